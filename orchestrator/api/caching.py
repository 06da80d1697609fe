"""`orchestrator cache`: fill a job's cache ahead of training, show it, or prune it."""

import datetime
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace

from orchestrator.cache import policy, segments
from orchestrator.cache.client import Cache
from orchestrator.cluster.capacity import ClusterSnapshot, describe, this_node
from orchestrator.cluster.connection import connected
from orchestrator.cluster.event_queue import EventQueue
from orchestrator.cluster.scaling_policy import STALL_SECONDS
from orchestrator.cluster.sizing import fit_fill
from orchestrator.driver import prepare
from orchestrator.errors import JobError, RunError
from orchestrator.events import Event, Message, StagesAwaited, Starved
from orchestrator.job import Job
from orchestrator.lazy import ray
from orchestrator.loading.micro_steps import MicroStep
from orchestrator.logs import log, shown_by
from orchestrator.schedule import Cursor
from orchestrator.sources.images import isolation
from orchestrator.storage import Location
from orchestrator.telemetry.log_capture import LogCapture
from orchestrator.telemetry.progress import Console, duration
from orchestrator.text import count, size
from orchestrator.training.config import WorkerConfig

_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_REMARKS = 60
_STALE_SECONDS = 3600


def fill(job: Job, *, quiet: bool = False) -> dict[str, int]:
    """Encode what the job's run would, and at least one epoch. Returns the images and captions encoded and skipped."""
    if not job.cache.enabled:
        raise JobError("cache.enabled is false, so there is no cache to fill. Set it to true.")
    console = Console(quiet=quiet)
    with shown_by(console.log):
        config = prepare.prepare_trial(job.replace({"cache.write": "always"}))
        if not config.family.encoders:
            log.info(f"{config.family.title} has no frozen encoders, so there is nothing to cache.")
            if config.stream.stages.models:
                log.info("To run its model stages ahead of training, use 'orchestrator inspect JOB --list'.")
            return {"images_encoded": 0, "captions_encoded": 0, "skipped": 0}
        with LogCapture().capturing(), connected():
            return fill_on_ray(config, console)


class Patience:
    """How long the actors may give nothing. It grows with each restart, since they may only be slow."""

    def __init__(self, seconds: float) -> None:
        self._least = self._seconds = seconds
        self.since = -math.inf
        """Time before this was spent waiting for the model stages, or for earlier actors."""

    def runs_out(self, waited: float) -> bool:
        if min(waited, time.monotonic() - self.since) <= self._seconds:
            return False
        self._seconds, self.since = 2 * self._seconds + isolation.TIMEOUT_SECONDS, time.monotonic()
        return True

    def note(self, micro_step: MicroStep) -> MicroStep:
        if any(skip.reason in isolation.REASONS for skip in micro_step.skipped):  # a file was to blame
            self._seconds = self._least
        return micro_step


def fill_on_ray(config: WorkerConfig, console: Console, goes_on: Callable[[], bool] = lambda: True) -> dict[str, int]:
    from orchestrator.stream.graph import open_stream

    plan, queue = fit_fill(config.job.resources, ClusterSnapshot.first().capacity(), config.stream.stages), EventQueue()
    stream = replace(prepare.with_encoding(config, plan.gpus_each > 0).stream, filling=True)
    log.info(
        f"Starting {plan.encoders} fed by {count(plan.actors, 'CPU actor')}" + "".join(map(", {}".format, plan.stages))
    )
    (iterator,) = open_stream(stream, Cursor(), plan, this_node(), queue.emit)
    cache, remarked, awaited = iterator.actors.cache(), 0.0, "the actors"
    patience = Patience(STALL_SECONDS + config.job.data.outage_seconds)
    assert cache is not None

    def relay(events: list[Event]) -> None:
        nonlocal remarked, awaited
        for event in events:
            match event:
                case Message(text):
                    console.log(text)
                case StagesAwaited(names):
                    awaited, patience.since = f"the stages {names}", time.monotonic()
                case Starved(seconds) if patience.runs_out(seconds):
                    # New actors decode what was under way in isolation, and so find a file that hangs.
                    console.log(f"No data came for {seconds:.0f} s. Starting the actors again.")
                    iterator.actors.coordinator.reopen.remote(plan, True)
                case Starved(seconds) if seconds > remarked + _SECONDS_BETWEEN_REMARKS:
                    remarked, free = seconds, describe(ClusterSnapshot.take().capacity().present)
                    console.log(f"No data for {seconds:.0f} s: waiting for {awaited}. The cluster has {free} free.")
                    awaited = "the actors"
                case Starved(seconds):
                    remarked = min(remarked, seconds)

    def last_events() -> None:
        """What the cache reported as it closed."""
        with suppress(ray.exceptions.RayError):  # an earlier error is the one to report
            relay(queue.take())

    with ExitStack() as ending:
        ending.callback(last_events)
        ending.enter_context(queue.polling(relay))
        reader = iterator.reader(lambda: not goes_on())
        for step in reversed((reader.close, cache.manager.commit, iterator.close, reader.join)):
            ending.callback(step)
        return drain(_while(goes_on, map(patience.note, reader)), cache)


def _while(goes_on: Callable[[], bool], micro_steps: Iterator[MicroStep]) -> Iterator[MicroStep]:
    for micro_step in micro_steps:
        if not goes_on():
            raise KeyboardInterrupt
        yield micro_step


def drain(micro_steps: Iterator[MicroStep], cache: Cache) -> dict[str, int]:
    """Count the encoded micro-batches as they come."""
    encoded, skipped = Counter[str](), set[str]()
    began = logged_at = time.monotonic()

    def so_far() -> str:
        return f"{count(encoded['latents'], 'image')} and {count(encoded['text'], 'caption')}"

    try:
        for micro_step in micro_steps:
            if micro_step.error:
                raise micro_step.error
            encoded.update(micro_step.batch.encoded if micro_step.batch else {})
            for skip in micro_step.skipped:
                if skip.id not in skipped and len(skipped) < 10:
                    log.info(f"Skipped {skip.id}: {skip.reason}")
                skipped.add(skip.id)
            if time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
                logged_at = time.monotonic()
                log.info(f"Encoded {so_far()}, at {encoded['latents'] / (logged_at - began):.1f} images/s")
                if cache.manager.is_full():
                    break
    except KeyboardInterrupt:
        raise RunError(f"Stopped after {so_far()}. Run the same command to carry on.") from None
    cache.manager.commit()
    ending = "The cache took no more" if cache.manager.is_full() else "The cache is ready"
    log.info(f"Encoded {so_far()} in {duration(time.monotonic() - began)}, and skipped {len(skipped):,}. {ending}.")
    return {"images_encoded": encoded["latents"], "captions_encoded": encoded["text"], "skipped": len(skipped)}


def show(job: Job) -> list[str]:
    folder, own = _folder_and_namespaces(job)
    stored = segments.listed(folder)
    index = sum(entry.size for entry in (folder / "index").walk())
    total = sum(segment.size for segment in stored)
    lines = [f"{folder}: {size(total)} of {job.cache.max_gb:g} GB allowed, and {size(index)} of indexes"]
    for namespace, group in itertools.groupby(sorted(stored), lambda segment: segment.namespace):
        members = list(group)
        newest = datetime.datetime.fromtimestamp(max(one.milliseconds for one in members) / 1000)
        entries, taken = sum(one.entries for one in members), size(sum(one.size for one in members))
        whose = "this job" if namespace in own else "another encoder or precision"
        lines.append(f"  {namespace:<30} {entries:>10,} entries {taken:>9}  {newest:%Y-%m-%d %H:%M}  {whose}")
    kept = Counter[str]()
    for entry in (folder / "stages").walk():
        kept["-".join(entry.path.partition("/")[0].split("-")[:2])] += entry.size * ("/" in entry.path)
    return lines + [f"  {f'stages/{name}':<49} {size(taken):>9}" for name, taken in sorted((+kept).items())]


def prune(job: Job) -> list[str]:
    """Delete the segments that the job cannot use, then the oldest others until `cache.max_gb` is met."""
    folder, own = _folder_and_namespaces(job)
    room, removed = job.cache.max_gb * 10**9, []
    for segment in reversed(segments.listed(folder)):
        if segment.namespace not in own or (room := room - segment.size) < 0:
            (folder / segment.path).remove()
            removed.append(segment.size)
    for kind in segments.KINDS if folder.is_local else ():  # what a killed run was writing
        for entry in list((folder / kind).walk()):
            age = time.time() - int(entry.version.rpartition("-")[2] if entry.size else 0) / 10**9
            if ".segment." in entry.path and entry.path.endswith(".partial") and age > _STALE_SECONDS:
                (folder / kind / entry.path).remove()
    return [f"Removed {count(len(removed), 'segment')} ({size(sum(removed))})", *show(job)]


def _folder_and_namespaces(job: Job) -> tuple[Location, set[str]]:
    job, family = prepare.identify(job)
    accepted = policy.precisions(job, on_gpu=True)  # the wider of the two choices
    found = policy.namespaces(family, accepted, policy.folder_of(job))
    return policy.folder_of(job), {namespace for by_precision in found.values() for namespace in by_precision.values()}
