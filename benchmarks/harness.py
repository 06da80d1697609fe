"""What the cases share."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

from testing import REHEARSAL

T = TypeVar("T")


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        low, high = self.at_least, self.at_most
        # So that a value that is not a number misses.
        return not ((low is None or self.value >= low) and (high is None or self.value <= high))

    def __str__(self) -> str:
        target = "".join(
            f"{sign} {bound:g}" for sign, bound in (("≥", self.at_least), ("≤", self.at_most)) if bound is not None
        )
        value = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        return f"| {self.name} | {value} {self.unit} | {target}{' MISSED' * self.missed} |"


def not_run(reason: str) -> None:
    print(f"| Not run: {reason} | | |")


def rehearsing() -> bool:
    """Whether a GPU's case runs on CPU only to show that its code works, and so as briefly as it can."""
    return bool(os.environ.get(REHEARSAL))


def device() -> Any:
    import torch

    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def summary_of(job: Any) -> dict[str, Any]:
    """Of a run in this process, without Ray."""
    from orchestrator.training.distributed.context import DistributedContext
    from testing.in_process import train_here

    return train_here(job, world=DistributedContext(device())).summary


def one_thread_each() -> Any:
    """For processes started inside. A trainer then takes one core, as on a GPU, and no team of threads spins."""
    return mock.patch.dict(os.environ, OMP_NUM_THREADS="1")


def _call(function: Callable[..., T], *arguments: Any) -> T:
    multiprocessing.set_start_method(None, force=True)  # a DataLoader gets its platform's default, as in a script
    return function(*arguments)


def apart(function: Callable[..., T], *arguments: Any) -> T:
    """Call it in a new process, so that no case inherits another's memory, threads or GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_call, function, *arguments).result()
