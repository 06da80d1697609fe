"""A rank of two that fails at a chosen place, for real, and the other that saves the run."""

import json
import os
import signal
import threading
import traceback
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from orchestrator.errors import JobError, PeerLost
from orchestrator.events import GroupTimed
from orchestrator.loading import local
from orchestrator.runfolder import Checkpoints
from orchestrator.telemetry.timings import RankTimings
from orchestrator.training.callbacks.checkpoints import Exporter
from orchestrator.training.callbacks.metrics import MetricsLogger
from orchestrator.training.callbacks.validation import Validator
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.distributed.gathering import Gatherer
from orchestrator.training.distributed.gradient_reducer import GradientReducer
from orchestrator.training.step import TrainStep
from orchestrator.training.trainer import Trainer
from testing.in_process import train_here

_PLACES = {
    "forward": (TrainStep, "accumulate"),
    "exchange": (GradientReducer, "finish"),
    "overlapped": (GradientReducer, "_receive"),
    "stats": (Trainer, "_reduce"),
    "validation": (Validator, "loss"),
    "checkpoint": (Checkpoints, "_write"),
    "rows": (Gatherer, "serve"),
    "timings": (MetricsLogger, "gather_timings"),
    "export": (Exporter, "on_train_end"),
}


class Fault(NamedTuple):
    rank: int
    place: str
    step: int
    """The last whole one."""
    kind: str = "dies"
    """Or it `hangs`, has `no memory`, dies while the other is `starved`, or after an exchange that `failed late`."""


def in_child(scratch, environment, job, fault):
    """A fork of a rank that has its imports, so a death costs no start."""
    rank = dist.get_rank()
    result = Path(scratch, str(rank))
    if child := os.fork():
        os.waitpid(child, 0)
        return json.loads(result.read_text()) if result.exists() else None

    def end(**outcome):
        result.write_text(json.dumps(outcome))
        os._exit(0)

    try:
        signal.alarm(280)
        os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
        _inherited = list(dist.distributed_c10d._world.pg_map)  # their destructors would join the parent's threads
        dist.destroy_process_group()
        dist.init_process_group("gloo", Path(scratch, "store").as_uri(), rank=rank, world_size=2)
        world = DistributedContext(torch.device("cpu"), rank, 2, dist.new_group(backend="gloo"))
        _arm(fault, world, end, Path(scratch, str(1 - rank)))
        train_here(job, world=world)
    except BaseException:
        end(error=traceback.format_exc())
    finally:
        os._exit(1)


def _arm(fault, world, end, other):
    owner, name = _PLACES[fault.place]
    original, run, all_reduce, stream = (
        getattr(owner, name),
        Trainer.run,
        DistributedContext.all_reduce,
        local.local_stream,
    )
    trainers, late = [], fault.kind == "failed late"

    def is_at(step):
        return bool(trainers) and trainers[0].state.cursor.step == step

    def failing(*given):
        if is_at(fault.step + late):
            if fault.kind == "no memory":
                raise torch.OutOfMemoryError
            while fault.kind == "hangs" and not other.exists():
                threading.Event().wait(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*given)

    def surviving(trainer, micro_steps):
        trainers.append(trainer)
        try:
            run(trainer, micro_steps)
        except PeerLost as error:
            saved = trainer.save_alone()
            threads = [one.name for one in threading.enumerate() if one.name.startswith(("checkpoint", "tensorboard"))]
            timed = RankTimings(trainer.state.events.of(GroupTimed)[0].table).column("steps").tolist()
            end(step=trainer.state.cursor.step, saved=saved, reason=str(error), threads=threads, timed=timed)
        except (JobError, torch.OutOfMemoryError):
            end(step=trainer.state.cursor.step)

    def as_aborted(self, tensor):
        """NCCL then leaves anything in the buffer, and raises nothing."""
        return tensor.add_(1) if is_at(fault.step) else all_reduce(self, tensor)

    def starved(*given):
        for micro_step in stream(*given):
            if micro_step.place[0] > fault.step:
                while not (is_at(fault.step) and trainers[0].state.timer.phase == "data_wait"):
                    threading.Event().wait(0.05)
                world.abort()
                threading.Event().wait()
            yield micro_step

    Trainer.run = surviving
    if late:
        DistributedContext.queues, DistributedContext.all_reduce = True, as_aborted
    if world.rank == fault.rank:
        setattr(owner, name, failing)
    elif fault.kind == "starved":
        local.local_stream = starved
    elif fault.place == "rows":  # the driver gives the other up while this one waits for its rows
        Gatherer.serve = lambda *given: world.abort() or original(*given)
