"""The training loop. It takes any iterator of micro-steps, so it runs the same with Ray and without."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from orchestrator.job import Train
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.models import memory
from orchestrator.models.types import Inputs, Tensor, Tensors
from orchestrator.schedule import Step
from orchestrator.seeding import GLOBAL_GENERATORS, seed_for
from orchestrator.telemetry.timer import StepTimer, StepTimes
from orchestrator.training.distributed.step_stats import StepStats
from orchestrator.training.distributed.watch import Receipt
from orchestrator.training.rates import learning_rate
from orchestrator.training.step import TrainStep


class StepResult(NamedTuple):
    step: Step
    stats: StepStats
    """Of all ranks together."""
    rate: float
    result: Tensor
    """The loss and the gradient's norm. Valid once `times` has been read."""
    times: StepTimes
    receipt: Receipt
    """Until it is confirmed, the device may yet skip the update."""

    @property
    def final(self) -> bool:
        return self.step.last or self.stats.stop > 0


def _take_alike(waiting: list[Inputs]) -> tuple[Inputs, int]:
    """The inputs of one pass, and of how many micro-batches: all that wait, unless their tensors differ in kind."""
    if len(waiting) == 1 or len({frozenset((name, one.shape) for name, one in own.items()) for own in waiting}) > 1:
        return waiting.pop(0), 1
    joined, count = {name: torch.cat([own[name] for own in waiting]) for name in waiting[0]}, len(waiting)
    waiting.clear()
    return joined, count


def train_steps(
    micro_steps: Iterator[MicroStep],
    encode: Callable[[MicroStep], Tensors],
    train_step: TrainStep,
    reduce_stats: Callable[[StepStats], StepStats],
    train: Train,
    timer: StepTimer,
    sharded: bool = False,
) -> Iterator[StepResult]:
    """Yields after each optimiser step. An error on any rank is raised on all, with its step left unapplied."""
    stats, waiting = StepStats(), list[Inputs]()
    for micro_step in micro_steps:
        stats.note(micro_step)
        timer.note(micro_step.spent)
        inputs, failed = None, False
        if micro_step.step:
            train_step.begin(micro_step.step.number)
        try:
            if micro_step.step and micro_step.has_samples and not stats.out_of_memory:
                timer.switch("encode")
                inputs = encode(micro_step)
            passed, failed = train_step.align(inputs, micro_step.error is not None)
            waiting += [passed] if micro_step.step and passed else []
            while waiting and not micro_step.joins_next:
                joined, count = _take_alike(waiting)
                last = micro_step.closes and not waiting
                timer.switch("startup" if train_step.is_new(joined, last) else "compute")
                with GLOBAL_GENERATORS:
                    graphed = train_step.accumulate(joined, seed_for(train.seed, "dropout", *micro_step.place), last)
                stats.micro_batches += count * (inputs is not None or not sharded)  # a filler does not count
                stats.graphed += count * graphed
        except RuntimeError as error:
            # Sharded ranks are inside a collective, and the controller judges a fast path by how its first use ends.
            if not memory.ran_out(error) or sharded or train_step.first_use.open:
                raise
            stats.out_of_memory, waiting = 1, []
        if micro_step.closes or failed:
            timer.switch("sync")
            train_step.reduce_gradients()  # whatever the error, since other ranks may have begun it
            receipt = train_step.reducer.receipt()
            counts = {"images": stats.samples, "micro_batches": stats.micro_batches, "graphed": stats.graphed}
            timer.note({"steps": 1, **counts})
            if train_step.own_loss is not None:
                receipt.confirm()  # unlike the wait for the loss's verdict, this one ends if a peer is lost
                stats.error = stats.error or train_step.loss_error
            everyone, stats = reduce_stats(stats), StepStats()
            if everyone.error:
                raise everyone.error
            assert micro_step.step is not None
            if train_step.ema or train_step.scale.active or train.optimizer != "adamw":
                receipt.confirm()  # only AdamW's own step can be called off on the device
            timer.switch("update")
            rate = learning_rate(train, micro_step.step.number, micro_step.step.progress)
            result = train_step.update(everyone.samples, rate)
            if train_step.ema:
                train_step.ema.update(micro_step.step.number)
            timer.switch("other")
            step = replace(micro_step.step, findings=everyone.findings)
            yield StepResult(step, everyone, rate, result, timer.end_step(), receipt)
        timer.switch("data_wait")
