"""Where each rank's seconds went. Once a step the ranks share a row of numbers each, and those tables add up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from orchestrator.cluster.pool_autoscaler import Load
from orchestrator.cluster.stage_pools import STAGE_POOLS

WORK = ("data_wait", "copy", "encode", "compute", "update", "other")
"""A rank's own time in a step."""
PAUSES = ("startup", "checkpoint", "validation")
ON_DUTY = (*WORK, "sync", "validation")
"""The time over which the GPU's utilisation is reckoned."""
STREAM = ("cache", "fetch", "decode", "stages", "actor_cpu", "pool", "prepare", "opened", "resized", *STAGE_POOLS)
_COUNTS = ("steps", "images", "micro_batches", "graphed", "flops")
COLUMNS = (*_COUNTS, *WORK, "sync", *PAUSES, "launch", "gpu_busy", "at_peak", "callbacks", *STREAM)
"""`at_peak` is the seconds that the `flops` would take at the device's peak rate. `callbacks` is a part of `other`."""
_AT = {name: place for place, name in enumerate(COLUMNS)}
_OWN = [_AT[name] for name in (*WORK, *PAUSES)]
_COSTS = ("data_wait", "copy", "encode", "checkpoint", "validation", "startup", "callbacks")
_COSTLY = [_AT[name] for name in _COSTS]


def row_of(amounts: Mapping[str, float]) -> list[float]:
    return [amounts.get(name, 0.0) for name in COLUMNS]


@dataclass(frozen=True)
class RankTimings:
    """Of some steps."""

    table: np.ndarray = field(default_factory=lambda: np.zeros((1, len(COLUMNS))))
    """A row for each rank."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """The seconds that the run would have saved without each thing. What one rank loses, all lose."""

    @staticmethod
    def of_step(table: np.ndarray) -> "RankTimings":
        own = table[:, _OWN].sum(axis=1)
        costs = dict(zip(_COSTS, own.max() - (own[:, None] - table[:, _COSTLY]).max(axis=0), strict=True))
        # The last rank to arrive waits for no other, so its time is the exchange's alone.
        costs["exchange"] = table[:, _AT["sync"]].min()
        computing = table[:, _AT["compute"]]
        costs["imbalance"] = computing.max() - computing.mean()
        return RankTimings(table, {name: float(cost) for name, cost in costs.items()})

    def __add__(self, other: "RankTimings") -> "RankTimings":
        """A rank that only one of them has keeps its own row."""
        table = np.zeros((max(len(self.table), len(other.table)), len(COLUMNS)))
        for one in (self.table, other.table):
            table[: len(one)] += one
        return RankTimings(table, {name: self.cost(name) + other.cost(name) for name in {*self.costs, *other.costs}})

    def cost(self, name: str) -> float:
        return self.costs.get(name, 0.0)

    def column(self, name: str) -> np.ndarray:
        return self.table[:, _AT[name]]

    @cached_property
    def _totals(self) -> list[float]:
        return self.table.sum(axis=0, dtype=float).tolist()

    def total(self, name: str) -> float:
        return self._totals[_AT[name]]

    def mean(self, name: str) -> float:
        return self.total(name) / len(self.table)

    @property
    def steps(self) -> float:
        return float(self.column("steps")[0])

    @property
    def wall(self) -> float:
        return sum(map(self.mean, (*WORK, "sync", *PAUSES)))

    @property
    def seconds(self) -> float:
        """In the steps themselves."""
        return max(1e-9, self.wall - sum(map(self.cost, PAUSES)))

    @property
    def unloaded(self) -> float:
        """Of one step: its seconds if no rank had waited for data or encoded any."""
        own = sum(self.column(name) for name in WORK if name not in ("data_wait", "copy", "encode"))
        return float(np.max(own)) + self.cost("exchange")

    @property
    def spent(self) -> dict[str, float]:
        return {name: self.total(name) for name in STREAM}

    @property
    def load(self) -> Load:
        return Load(self.steps, self.total("images"), self.seconds, self.cost("data_wait"), self.spent)

    def launch_overhead(self) -> np.ndarray:
        """For each rank, how long its GPU stood idle while it had a pass to run. It needs the GPU's utilisation."""
        kernels = sum(self.column(name) for name in ("encode", "compute", "update", "sync", "validation"))
        idle = np.clip(kernels - self.column("gpu_busy"), 0, self.column("compute"))
        return np.where(self.column("gpu_busy") > 0, idle, 0)

    def phases(self) -> dict[str, float]:
        """The summary's parts, as a mean over the ranks."""
        joined = {"data_wait": ("data_wait", "copy"), "compute": ("compute", "update")}
        names = ("startup", "data_wait", "encode", "compute", "sync", "checkpoint", "validation", "other")
        return {name: sum(map(self.mean, joined.get(name, (name,)))) for name in names}

    def ranks(self, memory: Mapping[int, tuple[int, int]]) -> list[dict[str, object]]:
        launching, found = self.launch_overhead(), list[dict[str, object]]()
        for rank, numbers in enumerate(self.table.tolist()):
            row = dict(zip(COLUMNS, numbers, strict=True))
            exchange, on_duty = min(row["sync"], self.cost("exchange")), sum(row[name] for name in ON_DUTY)
            seconds = {name: row[name] for name in ("data_wait", "copy", "encode")}
            seconds |= {"compute": row["compute"] + row["update"] - launching[rank], "launch": launching[rank]}
            seconds |= {"exchange": exchange, "slower_rank": row["sync"] - exchange}
            seconds |= {name: row[name] for name in ("checkpoint", "validation", "startup", "other")}
            seconds = {name: round(float(one), 3) for name, one in seconds.items()}
            utilisation = round(row["gpu_busy"] / on_duty, 3) if row["gpu_busy"] else None
            peak, total = memory.get(rank, (None, None))
            gpu = {"gpu_utilisation": utilisation, "gpu_memory_peak": peak, "gpu_memory_total": total}
            found.append({"rank": rank, "images": round(row["images"]), "seconds": seconds, **gpu})
        return found
