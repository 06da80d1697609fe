"""`orchestrator cache`: fill a job's cache ahead of training, show it, or prune it."""

import datetime
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from orchestrator.cluster.capacity import Survey
from orchestrator.cluster.connection import connected, native_errors_to_sys_stderr
from orchestrator.cluster.sizing import fit_fill
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.models.family import Family
from orchestrator.run import prepare
from orchestrator.runfolder import RunFolder
from orchestrator.schedule import Cursor
from orchestrator.storage import Location
from orchestrator.stream.cache import policy, segments
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.turns import Turn
from orchestrator.telemetry.chatter import Chatter
from orchestrator.telemetry.progress import Console, duration
from orchestrator.text import count, size

_SECONDS_BETWEEN_LINES = 10
_STALE_SECONDS = 3600


def fill(job: Job, *, quiet: bool = False) -> dict[str, int]:
    """Encode what the job's run would, and at least one epoch. Returns the images and captions encoded and skipped."""
    console = Console(quiet=quiet)
    if not job.cache.enabled:
        raise JobError("cache.enabled is false, so there is no cache to fill. Set it to true.")
    folder = RunFolder(Location.parse(job.output).lasting)
    assignment = prepare.prepare(job.replace({"cache.write": "always"}), folder, console.say, resume=False)
    prepare.describe(assignment, console.say)
    if not assignment.family.encoders:
        console.say(f"{assignment.family.title} has no frozen encoders, so there is nothing to cache.")
        return {"images_encoded": 0, "captions_encoded": 0, "skipped": 0}

    with Chatter().capturing(), connected():
        from orchestrator.cluster.mailbox import messenger, open_mailbox, relayed
        from orchestrator.stream.graph import open_stream

        shape, mailbox = fit_fill(job.resources, Survey.first().capacity()), open_mailbox()
        assert shape.encoders is not None
        plan = prepare.with_encoding(assignment, shape.gpus_each > 0, console.say).plan
        console.say(f"Starting {shape.encoders} fed by {count(shape.actors, 'CPU actor')}")
        with native_errors_to_sys_stderr():
            (outlet,) = open_stream(replace(plan, filling=True), Cursor(), shape, messenger(mailbox))
        cache = outlet.helpers.cache()
        assert cache is not None
        with relayed(mailbox, console.say), ExitStack() as ending:
            receiver = outlet.receiver()
            for step in reversed((receiver.close, outlet.close, receiver.join, cache.keeper.close)):
                ending.callback(step)
            return drain(iter(receiver), cache, console)


def drain(turns: Iterator[Turn], cache: Cache, console: Console) -> dict[str, int]:
    """Count the encoded turns as they come."""
    encoded, skipped = Counter[str](), set[str]()
    began = said_at = time.monotonic()

    def so_far() -> str:
        return f"{count(encoded['latents'], 'image')} and {count(encoded['text'], 'caption')}"

    try:
        for turn in turns:
            if turn.fault:
                raise turn.fault
            encoded.update(turn.batch.encoded if turn.batch else {})
            for skip in [*(turn.step.skipped if turn.step else ()), *(turn.batch.skipped if turn.batch else ())]:
                if skip.id not in skipped and len(skipped) < 10:
                    console.say(f"Skipped {skip.id}: {skip.reason}")
                skipped.add(skip.id)
            if time.monotonic() - said_at > _SECONDS_BETWEEN_LINES:
                said_at = time.monotonic()
                console.say(f"Encoded {so_far()}, at {encoded['latents'] / (said_at - began):.1f} images/s")
                if cache.keeper.is_full():
                    break
    except KeyboardInterrupt:
        raise RunError(f"Stopped after {so_far()}. Run the same command to carry on.") from None
    cache.keeper.commit()
    ending = "The cache took no more" if cache.keeper.is_full() else "The cache is ready"
    console.say(f"Encoded {so_far()} in {duration(time.monotonic() - began)}, and skipped {len(skipped):,}. {ending}.")
    return {"images_encoded": encoded["latents"], "captions_encoded": encoded["text"], "skipped": len(skipped)}


def show(job: Job) -> list[str]:
    job, family = prepare.identified(job)
    folder, own = policy.folder_of(job), _own_shelves(job, family)
    stored = segments.listed(folder)
    index = sum(entry.size for entry in (folder / "index").walk())
    total = sum(segment.size for segment in stored)
    lines = [f"{folder}: {size(total)} of {job.cache.max_gb:g} GB allowed, and {size(index)} of indexes"]
    for shelf, group in itertools.groupby(sorted(stored), lambda segment: segment.shelf):
        members = list(group)
        newest = datetime.datetime.fromtimestamp(max(one.milliseconds for one in members) / 1000)
        entries, taken = sum(one.entries for one in members), size(sum(one.size for one in members))
        whose = "this job" if shelf in own else "another encoder or precision"
        lines.append(f"  {shelf:<30} {entries:>10,} entries {taken:>9}  {newest:%Y-%m-%d %H:%M}  {whose}")
    return lines


def prune(job: Job) -> list[str]:
    """Delete the segments that the job cannot use, then the oldest others until `cache.max_gb` is met."""
    job, family = prepare.identified(job)
    folder, own = policy.folder_of(job), _own_shelves(job, family)
    room, removed = job.cache.max_gb * 10**9, []
    for segment in reversed(segments.listed(folder)):
        if segment.shelf not in own or (room := room - segment.size) < 0:
            (folder / segment.path).remove()
            removed.append(segment.size)
    for kind in segments.KINDS if folder.is_local else ():  # what a killed run was writing
        for entry in list((folder / kind).walk()):
            age = time.time() - int(entry.version.rpartition("-")[2] if entry.size else 0) / 10**9
            if ".segment." in entry.path and entry.path.endswith(".partial") and age > _STALE_SECONDS:
                (folder / kind / entry.path).remove()
    return [f"Removed {count(len(removed), 'segment')} ({size(sum(removed))})", *show(job)]


def _own_shelves(job: Job, family: Family) -> set[str]:
    found = policy.shelves(family, policy.precisions(job, on_gpu=True))  # the wider of the two choices
    return {shelf for by_precision in found.values() for shelf in by_precision.values()}
