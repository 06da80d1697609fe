"""The training loop. It takes any iterator of turns, so it runs the same with Ray and without."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from orchestrator.chance import GLOBAL_GENERATORS, seed_for
from orchestrator.job import Train
from orchestrator.schedule import Step
from orchestrator.stream.turns import Turn
from orchestrator.telemetry.clock import Clock, Lap
from orchestrator.training.agreement import Share
from orchestrator.training.stepper import Stepper, learning_rate


class Trained(NamedTuple):
    step: Step
    share: Share
    """Of all ranks together."""
    rate: float
    result: Tensor
    """The loss and the gradient's norm. Valid once `lap` has been read."""
    lap: Lap


def train_steps(
    turns: Iterator[Turn],
    encode: Callable[[Turn], dict[str, Tensor]],
    stepper: Stepper,
    agree: Callable[[Share], Share],
    train: Train,
    clock: Clock,
) -> Iterator[Trained]:
    """Yields after each optimiser step. A fault on any rank is raised on all, with its step left unapplied."""
    share = Share()
    for turn in turns:
        share.note(turn)
        clock.note(turn.spent)
        inputs = None
        if turn.step and turn.batch and any(turn.batch.ids):
            clock.switch("encode")
            inputs = encode(turn)
        passed, faulted = stepper.together(inputs, turn.fault is not None)
        if turn.step and passed:
            clock.switch("startup" if stepper.is_new(passed, turn.closes) else "compute")
            seed = seed_for(train.seed, "dropout", turn.step.number, turn.position)
            with GLOBAL_GENERATORS:
                graphed = stepper.accumulate(passed, seed, turn.closes)
            share.micro_batches += inputs is not None
            share.graphed += graphed
        if turn.closes or faulted:
            clock.switch("sync")
            stepper.exchange()  # whatever the fault, since other ranks may have begun it
            clock.note(
                {"steps": 1, "images": share.samples, "micro_batches": share.micro_batches, "graphed": share.graphed}
            )
            everyone, share = agree(share), Share()
            if everyone.fault:
                raise everyone.fault
            assert turn.step is not None
            clock.switch("update")
            rate = learning_rate(train, turn.step)
            result = stepper.update(everyone.samples, rate)
            if stepper.average:
                stepper.average.update(turn.step.number)
            clock.switch("other")
            yield Trained(turn.step, everyone, rate, result, clock.lap())
        clock.switch("data_wait")
