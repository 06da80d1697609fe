"""What a sweep's trials share: the cluster, the listing, and the cache."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.api import caching
from orchestrator.cluster.capacity import Capacity, cpus_of
from orchestrator.cluster.sizing import judge, room_for
from orchestrator.driver import prepare, stage_outputs
from orchestrator.driver.continuation import comparable, is_operational
from orchestrator.driver.prepare import SharedData
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.logs import log
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.sweep import SweepFolder
from orchestrator.sources.listing import Listing
from orchestrator.telemetry.progress import Console
from orchestrator.training.config import WorkerConfig

_OF_THE_ENCODING = (
    *("data.", "validation.data", "train.precision", "model.encoder_precision"),
    *("model.path", "model.vae", "model.merge", "model.method", "model.lora.text_encoder"),
)


def digest(job: Job, sections: tuple[str, ...] = ("data.",)) -> str:
    own = {key: one for key, one in comparable(job).items() if key.startswith(sections) and not is_operational(key)}
    return hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:16]


class Listings:
    """The data is listed once for all the trials that have the same `data` settings."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder, self.found = folder, dict[str, Listing]()
        self._reads_videos: dict[str, bool] = {}

    def prepare(self, job: Job, run: RunFolder) -> WorkerConfig:
        """As for a new run. It writes nothing in the sweep's folder."""
        known = self.found.get(key := digest(job))
        config = prepare.prepare(job, run, resume=False, shared=SharedData(known) if known else None)
        reads = bool(config.job.data.frame_counts)
        if self._reads_videos.setdefault(key, reads) != reads:
            raise JobError("The sweep has image models and video models, which read other files. Sweep them apart.")
        self.found[key] = config.stream.with_held_out(None).listing
        return config

    def shared(self, key: str, config: WorkerConfig) -> SharedData:
        """With the refusals of the first trial. Otherwise the later ones would have other batches."""
        file = self._folder.location / f"refused-{key}.json"
        return SharedData(self.found[key], stage_outputs.first_refused(config.stream, file))


class Shares(NamedTuple):
    at_once: int
    jobs: list[Job]
    """With the resources that each may take."""


def divide(configs: Sequence[WorkerConfig], jobs: Sequence[Job], capacity: Capacity, at_once: int | None) -> Shares:
    """Trials side by side exchange no gradients, so each gets more workers only once all can run at the same time."""
    requests = [judge(one.job.resources, one.job.train.micro_batches, capacity, one.stream.stages) for one in configs]
    # A CPU worker uses every core of its node.
    nodes = sum(one.number for one in capacity.present if one.cpus)
    rooms = [room_for(one, capacity.possible) if one.gpus_each else nodes for one in requests]
    has_gpu_pools = any((one.encoders and one.encoders.gpus) or any(s.gpus for s in one.stages) for one in requests)
    takes_all = any(job.train.shard and not isinstance(job.resources.workers, int) for job in jobs)
    fitting = 1 if has_gpu_pools or takes_all else min(r // one.low for r, one in zip(rooms, requests, strict=True))
    at_once = max(1, min(len(jobs), at_once or fitting))
    if at_once == 1:
        return Shares(1, list(jobs))
    shares = []
    for job, request, room in zip(jobs, requests, rooms, strict=True):
        most = max(request.low, min(request.high, room // at_once))
        changes: dict[str, object] = {"resources.workers": most if most == request.low else (request.low, most)}
        if job.resources.cpus_per_worker == "auto" and not capacity.scales:  # or the first would take them all
            changes["resources.cpus_per_worker"] = (1 / most, max(1, cpus_of(capacity.present) // (at_once * most) - 1))
        shares.append(job.replace(changes))
    return Shares(at_once, shares)


def fill_cache(configs: Iterable[WorkerConfig], console: Console, goes_on: Callable[[], bool]) -> None:
    """Trials that run at the same time draw the same samples at the same time, so each would encode them all."""
    distinct = {
        (digest(one.job, _OF_THE_ENCODING), one.stream.settings): one
        for one in configs
        if one.family.encoders and one.job.cache.enabled and one.job.cache.write != "never"
    }
    if distinct:
        log.info("Encoding the data once, for all trials.")
    for config in distinct.values():
        try:
            caching.fill_on_ray(replace(config, stream=replace(config.stream, fills_an_epoch=False)), console, goes_on)
        except (JobError, RunError) as error:  # if it lies with the job, its trials fail with the same
            if not goes_on():
                return
            log.info(f"The trials encode the rest themselves. {error}")
