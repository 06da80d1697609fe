"""Compiling one kind of block after another for as long as that pays, by timing one micro-batch before and after."""

import math
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Protocol

from torch import nn

from orchestrator.first_use import FirstUse
from orchestrator.logs import log
from orchestrator.models.blocks import blocks_in
from orchestrator.models.compiling import Compiled, Outcome
from orchestrator.text import count
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.speedups.block_kinds import Kind, kinds_of
from orchestrator.training.speedups.compile_costs import Measured, Record, is_worth_trying, profits

_CLEAR_WIN = 0.98
_TIMED_PASSES = 3


class Subject(Protocol):
    """A model with a micro-batch to try it on."""

    blocks: Compiled

    @property
    def modules(self) -> Sequence[nn.Module]: ...

    @property
    def has_example(self) -> bool: ...

    def run_plain(self) -> None:
        """A pass in which Python calls each block."""

    def run(self) -> None:
        """A pass as training makes it."""

    def choose(self, blocks: Collection[nn.Module]) -> None:
        """Compile these and no others, and compare the example's outcome."""

    def give_up(self) -> None: ...


class CompileTrial:
    """Every rank of `world` makes the same calls, and gets the same answers."""

    def __init__(self, record: Record, world: DistributedContext, quiet: bool = False) -> None:
        self._record, self._world, self._quiet = record, world, quiet
        self.seconds = 0.0
        """For which training has paused."""

    def is_worth_running(self, left: float, checking: float) -> bool:
        return is_worth_trying(self._world.broadcast(self._record.read), left, checking)

    def has_compiled_before(self) -> bool:
        return any(one.cold is not None for one in self._world.broadcast(self._record.read).values())

    def run(self, subject: Subject, left: float, checking: float) -> None:
        """`left` is the time that plain passes would still take, and `checking` what other buckets will add."""
        began, world = time.perf_counter(), self._world
        blocks = [block for module in subject.modules for block in blocks_in(module)]
        own = kinds_of(blocks, subject.run_plain, world.synchronize) if subject.has_example else {}
        sent = {name: Kind(((), {}), one.members, one.seconds) for name, one in own.items()}
        kinds = next(filter(None, world.gather(sent)), own)
        measured = self._with_record(kinds)
        plain = best = world.totals([self._pass_seconds(subject)])[0]
        kept, done = list[str](), list[str]()

        def choose(names: Collection[str]) -> None:
            subject.choose([blocks[place] for name in names for place in kinds[name].members])

        while name := next(iter(profits(measured, left, checking + self.seconds, done)), None):
            done.append(name)
            before = time.perf_counter()
            choose([*kept, name])
            failed = subject.has_example and not subject.blocks.verified
            if failed and not subject.blocks.failed:
                log.info(f"Going on without compiling {subject.blocks.title}, because the trial's pass overflowed.")
            seconds = math.inf if failed else self._pass_seconds(subject)
            failed |= subject.blocks.failed  # a graph's capture, perhaps
            table = world.table([seconds, failed, time.perf_counter() - before, time.perf_counter() - began])
            seconds, (failed, cost, self.seconds) = float(table[:, 0].sum()), table[:, 1:].max(axis=0).tolist()
            if failed:  # the rank has said why
                subject.give_up()
                return
            measured[name] = measured[name].after(cost, (best - seconds) / plain)
            if seconds < best:
                kept, best = [*kept, name], seconds
        self._record.write(measured)
        if best > _CLEAR_WIN * plain:
            subject.give_up()
        elif kept[-1] != done[-1]:
            choose(kept)
        if not (done or self._quiet):
            log.info(f"No kind of block of {subject.blocks.title} would repay compiling, so the run goes on without.")
        elif not self._quiet:
            log.info(self._verdict(subject, sum(len(kinds[name].members) for name in kept), 1 - best / plain, left))

    def _with_record(self, kinds: dict[str, Kind]) -> dict[str, Measured]:
        earlier, total = self._world.broadcast(self._record.read), sum(one.seconds for one in kinds.values())
        return {name: earlier.get(name, Measured(one.seconds / total)) for name, one in kinds.items()}

    def _pass_seconds(self, subject: Subject) -> float:
        """The least of a few, since the first may capture a graph, and whatever else happens only adds time."""
        times = []
        for _ in range(1 + _TIMED_PASSES if subject.has_example else 0):
            self._world.synchronize()
            began = time.perf_counter()
            subject.run()
            self._world.synchronize()
            times.append(time.perf_counter() - began)
        return min(times, default=0)

    def _verdict(self, subject: Subject, blocks: int, saves: float, left: float) -> str:
        title = subject.blocks.title
        if subject.blocks.failed:
            return (
                f"Compiling {title} took {self.seconds:.0f} s and made it no faster, so the run goes on without. "
                f"To have later runs try again, delete {self._record.path}"
            )
        return (
            f"Compiling {count(blocks, 'block')} of {title} took {self.seconds:.0f} s. A pass takes {saves:.0%} "
            f"less time, which saves about {saves * left:,.0f} s in the rest of the run."
        )


class EncoderSubject:
    """The VAE, while it has a micro-batch to encode."""

    has_example = True

    def __init__(
        self,
        blocks: Compiled,
        shapes: Hashable,
        modules: Sequence[nn.Module],
        outcome: Callable[[], Outcome],
        first_use: FirstUse,
    ) -> None:
        self.blocks, self.modules = blocks, modules
        self._shapes, self._outcome, self._first_use = shapes, outcome, first_use

    def run_plain(self) -> None:
        self._outcome()

    def run(self) -> None:
        with self.blocks.used_for(self._shapes):
            self._outcome()

    def choose(self, blocks: Collection[nn.Module]) -> None:
        self.blocks.choose(blocks)
        self.blocks.verify(self._shapes, self.modules, self._outcome, self._first_use)

    def give_up(self) -> None:
        self.blocks.give_up()
