"""`orchestrator tune`: some seconds of a real run, which time each stage and leave nothing behind."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from orchestrator.api.tuning import Prices, Tuning
from orchestrator.cache import policy
from orchestrator.cluster.actors import get_result
from orchestrator.cluster.capacity import ClusterSnapshot
from orchestrator.cluster.connection import connected
from orchestrator.cluster.sizing import Request, fit, judge
from orchestrator.cluster.stage_pools import reserving
from orchestrator.driver import prepare
from orchestrator.errors import JobError, Outage, RunError, WorkerFailure
from orchestrator.job import Job
from orchestrator.lazy import ray
from orchestrator.logs import log, shown_by
from orchestrator.runfolder import RunFolder
from orchestrator.telemetry.log_capture import LogCapture
from orchestrator.telemetry.progress import Console
from orchestrator.training.config import WorkerConfig

_LEAST_STEPS = 5
_SECONDS_BETWEEN_REMARKS = 60
_UNDISTURBED: dict[str, object] = {
    "train.steps": 10**9,
    "train.checkpoint_every": 10**9,
    "train.checkpoint_minutes": 10**6,
    "train.snapshot_every": None,
    "train.compile": False,
    "train.overlap": False,
    "validation.holdout": 0,
    "validation.data": None,
    "validation.images": 0,
    "validation.metrics": [],
    "train.callbacks": [],
    "resources.max_failures": 0,
    "cache.enabled": False,
    "tracking.to": [],
}


def tune(
    job: Job,
    *,
    seconds: float = 15,
    gpu_price: float | None = None,
    cpu_price: float | None = None,
    link_gbps: float | None = None,
    quiet: bool = False,
) -> Tuning:
    """Time each stage of a job for some `seconds`, and leave nothing behind. Prices are for an hour."""
    prices = Prices(gpu_price, cpu_price)
    if not (seconds > 0 and (link_gbps is None or link_gbps > 0) and all((one or 0) >= 0 for one in prices)):
        raise JobError("The seconds and the link's speed must be above 0, and prices must not be below it.")
    with shown_by(Console(quiet=quiet).log):
        return _measure(job, seconds, prices, link_gbps)


def _measure(job: Job, seconds: float, prices: Prices, link_gbps: float | None) -> Tuning:
    began, real = time.monotonic(), prepare.prepare_trial(job)
    with LogCapture().capturing(), connected(), _scratch_beside(real.folder) as folder:
        from orchestrator.driver.controller import Controller

        snapshot = ClusterSnapshot.first()
        request = judge(job.resources, real.job.train.micro_batches, snapshot.capacity(), real.stream.stages)
        capacity = reserving(snapshot, request.stages).capacity()
        precisions = policy.precisions(real.job, request.gpus_each > 0)
        stream = replace(real.stream.with_held_out(None), precisions=precisions, index_folder=folder.location / "index")
        stream = replace(stream, outputs=[folder.stages], stages=replace(stream.stages, run_anew=True))
        searched_at, micro = time.monotonic(), real.job.train.micro
        largest = None if job.train.shard else _largest(replace(real, stream=stream), request)
        began += time.monotonic() - searched_at
        if largest is not None and largest < micro:
            micro = max(size for size in range(1, largest + 1) if real.job.train.batch_size % size == 0)

        # Two workers show the exchange. Sharded ones must be as many as the job needs to fit.
        now = fit(replace(request, low=1), capacity)
        workers = max(request.low, now.workers if now else 1) if job.train.shard else min(2, now.workers if now else 1)
        request = replace(request, low=workers, high=workers)
        if (plan := fit(request, capacity)) is not None:
            request = replace(request, cpus_per_worker=(plan.actors / workers,) * 2, most_encoders=plan.sizes[1])
        request = replace(request, stages=tuple(replace(pool, most=pool.least) for pool in request.stages))
        sizes = {"train.micro_batch_size": micro, "train.batch_size": micro * workers, "resources.workers": workers}
        short = real.job.replace(_UNDISTURBED | sizes)
        endless = replace(stream.settings, steps=10**9, epochs=None, holdout=0)
        settings = replace(endless, micro_batch_size=micro, micro_batches=workers)
        config = replace(real, job=short, folder=folder, stream=replace(stream, settings=settings))
        folder.launch.write(config.launch.encode())

        def stop_level() -> int:
            timings = controller.timings.settled
            return 2 if timings.seconds >= seconds and timings.steps >= _LEAST_STEPS else 0

        controller = Controller(config, request, snapshot.scaled, Console(quiet=True), stop_level, began)
        try:
            controller.run()
        except WorkerFailure as error:  # its log goes with the scratch folder
            raise RunError(f"{error.reason} Run 'orchestrator train' to have a log of it.") from None
        summary, timings = controller.summary(), controller.timings.settled
    if not timings.steps:
        raise RunError("The probe was stopped before it had timed a step. Run it again.")
    return Tuning(
        real.job.replace({"train.micro_batch_size": micro}),
        real.job.train.micro,
        controller.plan,
        timings,
        largest,
        summary["gradient_bytes"],
        summary["seconds"]["startup"],
        policy.count_draws(real.job, real.stream.listing),
        *policy.outlook(real.job, real.family, real.stream.listing, precisions[0]),
        prices,
        link_gbps,
        now.workers if now else workers,
        sum(info.samples for info in real.stream.listing.datasets),
    )


def _search(config: WorkerConfig, gpu_share: float) -> int:
    from orchestrator.training.speedups.batch_size_finder import largest_micro_batch

    return largest_micro_batch(config, gpu_share)


def _largest(config: WorkerConfig, request: Request) -> int:
    log.info("Looking for the largest micro-batch that fits.")
    options: dict[str, object] = {"num_gpus": request.gpus_each, "num_cpus": 0 if request.gpus_each else 1}
    options |= {"accelerator_type": request.accelerator_type} if request.accelerator_type else {}
    search = ray.remote(max_calls=1, max_retries=0, **options)(_search).remote(config, request.gpus_each)
    while not ray.wait([search], timeout=_SECONDS_BETWEEN_REMARKS)[0]:
        log.info(f"Still loading the model and searching, or waiting for room for {replace(request, low=1)}.")
    try:
        found: int = get_result(search)
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError):
        raise RunError("The probe's process died, perhaps for lack of memory on its node. Use a larger one.") from None
    if not found:
        raise JobError(
            "Not even one sample fits in a worker's memory. 'orchestrator plan' gives the settings that fit."
        )
    return found


@contextmanager
def _scratch_beside(folder: RunFolder) -> Iterator[RunFolder]:
    """Where every node can see it."""
    scratch = RunFolder(folder.location.parent / f".tune-{uuid.uuid4().hex[:8]}")
    try:
        with scratch.claimed():
            yield scratch
    finally:
        with suppress(OSError, Outage):
            if scratch.location.is_local:
                shutil.rmtree(scratch.location.path)
            for entry in list(scratch.location.walk()):
                (scratch.location / entry.path).remove()
