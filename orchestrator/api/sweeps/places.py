"""Where a sweep writes, where its cache is, and which step it starts from."""

from orchestrator.driver import prepare, unused
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.runfolder import recovery
from orchestrator.runfolder.origin import Origin, kept_step
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord


def output_of(job: Job, fresh: bool) -> SweepFolder:
    place = prepare.writable_output(job)
    try:
        if fresh:
            return SweepFolder(place.free_sibling().location)
        folder = SweepFolder(place.location)
        if folder.is_sweep() or place.is_free(beside=(".lock", ".leases/")):
            return folder
        holds = "holds a run" if place.is_run() else "exists and is not a sweep"
    except OSError as error:
        raise JobError(f"Cannot read the output {place}: {error}. Check the permissions or credentials.") from None
    raise JobError(f"The output {place} {holds}. Give the sweep another, such as output={place}-sweep.")


def with_shared_cache(job: Job, folder: SweepFolder) -> Job:
    """The one that a run with this output would have. A trial that sees each sample once still adds to it."""
    if not job.cache.enabled:
        return job
    path = job.cache.path or (folder.location.parent / unused.DEFAULT_CACHE).uri
    return job.replace({"cache.path": path, "cache.write": "never" if job.cache.write == "never" else "always"})


def origin_of(written: str | None, record: SweepRecord, folder: SweepFolder) -> Origin | None:
    """Once the sweep has a copy of the step, its run is not read again."""
    run, _, step = (record.origin or "").rpartition("@")
    if any(folder.run_of(one).is_run() for one in record.trials):
        readings = Origin.readings(written) if written else []
        if not (
            any(one.run == run and one.step in (None, int(step)) for one in readings if run) or not (run or written)
        ):
            start = f"--from {record.origin}" if run else "no --from"
            raise JobError(f"{folder} holds a sweep with {start}. Give the same, or --fresh for another sweep.")
        if run and recovery.saved_steps(folder.origin):
            return Origin(folder.origin, int(step), run)
        written = record.origin
    origin = Origin.parse(written) if written else None
    origin = origin and origin._replace(step=kept_step(origin)[1].cursor.step)
    record.origin = origin and f"{origin.run}@{origin.step}"
    return origin
