"""From the timings of `probe`, the settings to use and a forecast."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.cluster.pool_autoscaler import actor_seconds, enough
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.cluster.stage_pools import STAGE_POOLS, StagePool
from orchestrator.job import Job
from orchestrator.runfolder import JsonObject
from orchestrator.telemetry.diagnosis import MOST_PREFETCH
from orchestrator.telemetry.progress import duration
from orchestrator.telemetry.scaling import StepModel, exchanged_bytes
from orchestrator.telemetry.timings import RankTimings
from orchestrator.text import size

FORECAST_WORKERS = (1, 2, 4, 8, 16, 32, 64)
ASSUMED_GBPS = 100.0


class Prices(NamedTuple):
    """For an hour."""

    gpu: float | None = None
    cpu: float | None = None


@dataclass(frozen=True, repr=False)
class Tuning:
    """Rates are in images a second, for one worker unless noted otherwise."""

    job: Job
    """With a micro-batch that fits."""
    asked_micro_batch: int
    plan: ScalingPlan
    timings: RankTimings
    largest_micro_batch: int | None
    """None for a sharded model."""
    gradient_bytes: int
    startup_seconds: float
    draws: int
    encodings: int
    """Of the draws, those whose image is decoded and encoded."""
    cache_bytes: int
    prices: Prices = Prices()  # noqa: RUF009
    given_gbps: float | None = None
    fitting_workers: int = 1
    """Those that the cluster has room for, of which the probe used at most two."""
    samples: int = 0

    @property
    def _per_image(self) -> dict[str, float]:
        return {stage: seconds / max(1, self.timings.total("images")) for stage, seconds in self.timings.spent.items()}

    @property
    def _filled(self) -> float:
        """The real samples in a micro-batch."""
        return max(1e-9, self.timings.total("images") / max(1, self.timings.total("micro_batches")))

    def _step(self, warm: bool, workers: int = 1) -> StepModel:
        model = StepModel.of(self.timings)
        spared = self.timings.total("encode") / max(1, self.timings.total("micro_batches")) if warm else 0
        exchange = exchanged_bytes(self.gradient_bytes, workers) * 8e-9 / self.link_gbps
        return replace(model, micro_batch=model.micro_batch - spared, exchange=exchange)

    @property
    def link_gbps(self) -> float:
        if self.given_gbps or self.plan.workers == 1:
            return self.given_gbps or ASSUMED_GBPS
        sent = exchanged_bytes(self.gradient_bytes, self.plan.workers)
        return sent * 8e-9 / max(1e-6, self.timings.cost("exchange") / self.timings.steps)

    def fed_rate(self, warm: bool = False) -> float:
        """Of a worker that never waits."""
        each = self.job.train.micro_batches
        return each * self._filled / self._step(warm).seconds(each)

    def rate(self, cpus_per_worker: float, prefetch: int | None = None) -> float:
        """While images are read and decoded."""
        supply = cpus_per_worker / max(1e-9, actor_seconds(self._per_image, prefetch or self.plan.prefetch))
        return min(self.fed_rate(), supply)

    @property
    def prefetch(self) -> int:
        """As much as keeps an actor's CPU busy, where the job's own would leave a worker waiting."""
        spent, given = self._per_image, self.plan.prefetch
        working, occupied = actor_seconds(spent, 1 << 30), actor_seconds(spent, given)
        if enough(occupied * self.fed_rate()) == (actors := enough(working * self.fed_rate())):
            return given
        return min(MOST_PREFETCH, max(given, 1 + enough(occupied * given * self.fed_rate() / actors)))

    @property
    def cpus_per_worker(self) -> int:
        """The fewest that keep a worker fed, with a tenth to spare."""
        return enough(self.fed_rate() * actor_seconds(self._per_image, self.prefetch))

    @property
    def _stages(self) -> list[tuple[StagePool, float]]:
        """Each pool of the model stages, with its seconds for an image."""
        return [(pool, self._per_image[name]) for pool, name in zip(self.plan.stages, STAGE_POOLS, strict=False)]

    def _actors(self, seconds_per_image: float) -> int:
        """That keep all of the job's workers fed."""
        workers = self.job.resources.workers
        most = self.fitting_workers if workers == "auto" else workers if isinstance(workers, int) else workers[1]
        return enough(most * self.fed_rate() * seconds_per_image)

    @property
    def overrides(self) -> list[str]:
        found = [f"resources.cpus_per_worker={self.cpus_per_worker}"]
        if self.prefetch != self.plan.prefetch:
            found.append(f"resources.prefetch={self.prefetch}")
        if self.plan.encoders:
            found.append(f"resources.encoders.actors={self._actors(self._per_image['pool'])}")
        found += [f"{pool.setting}={self._actors(seconds)}" for pool, seconds in self._stages if pool.setting]
        if self.job.train.micro != self.asked_micro_batch:
            found.append(f"train.micro_batch_size={self.job.train.micro}")
        return found

    def forecast(self, workers: int) -> JsonObject:
        """For the job's samples, with CPUs that keep the workers fed, and at least a micro-batch a step for each."""
        train, hours = self.job.train, []
        micro_batches = max(train.micro_batches, workers)
        for warm, draws in ((False, self.encodings), (True, self.draws - self.encodings)):
            step = self._step(warm, workers).seconds(-(-micro_batches // workers))
            hours.append(draws / (micro_batches * self._filled) * step / 3600)
        whole, (gpu, cpu) = sum(hours) + self.startup_seconds / 3600, self.prices
        pool = self.plan.encoders.gpus * self.fed_rate() * self._per_image["pool"] if self.plan.encoders else 0
        gpu_hours = workers * (whole * (self.plan.gpus_each or 1) + hours[0] * pool)
        cpu_hours = workers * (whole + hours[0] * self.cpus_per_worker + hours[1])
        for stage, seconds in self._stages:  # each sample passes once
            busy = seconds * min(self.draws, self.samples) / 3600
            gpu_hours, cpu_hours = gpu_hours + busy * stage.gpus, cpu_hours + busy * (not stage.gpus)
        accumulation = self._step(self.encodings < self.draws, workers).accumulation(workers)
        return {
            "workers": workers,
            "batch_size": micro_batches * train.micro,
            "cpus": workers * self.cpus_per_worker,
            "images_per_second": self.draws / max(1e-9, 3600 * sum(hours)),
            "seconds": 3600 * whole,
            "cost": None if gpu is None and cpu is None else gpu_hours * (gpu or 0) + cpu_hours * (cpu or 0),
            "efficient_batch_size": accumulation * workers * train.micro,
        }

    def to_dict(self) -> JsonObject:
        needed, spent = self.cpus_per_worker, self._per_image
        ratios = sorted({needed, *(2**power for power in range(math.ceil(math.log2(needed)) + 2))})
        images, model = max(1, self.timings.total("images")), StepModel.of(self.timings)
        stages = {"fetch": spent["fetch"], "decode": spent["decode"], "own stages": spent["stages"]}
        for pool, seconds in self._stages:
            stages[pool.name] = stages.get(pool.name, 0) + seconds
        stages |= {"encode": spent["pool"] + self.timings.total("encode") / images, "copy": spent["prepare"]}
        stages |= {"train": self.timings.total("compute") / images + model.update / self.job.train.batch_size}
        return {
            "ms_per_image": {name: 1000 * seconds for name, seconds in stages.items()},
            "images_per_second": {ratio: self.rate(ratio, self.prefetch) for ratio in ratios},
            "warm_images_per_second": self.fed_rate(warm=True) if self.encodings < self.draws else None,
            "cpus_per_worker": needed,
            "largest_micro_batch": self.largest_micro_batch,
            "cache_bytes": self.cache_bytes if self.encodings < self.draws else 0,
            "link_gbps": self.link_gbps,
            "forecast": [self.forecast(workers) for workers in FORECAST_WORKERS],
            "overrides": self.overrides,
        }

    def __repr__(self) -> str:
        found, unit = self.to_dict(), "GPU" if self.plan.gpus_each else "worker"
        stages = ", ".join(f"{name} {ms:.3g}" for name, ms in found["ms_per_image"].items() if ms)
        lines = [f"Measured over {self.timings.steps:.0f} steps, in ms an image: {stages}", ""]
        lines.append(f"CPUs per {unit}  images/s")
        for ratio, rate in found["images_per_second"].items():
            remark = f"  the fewest that keep the {unit} fed" if ratio == found["cpus_per_worker"] else ""
            lines.append(f"{ratio:>{len(unit) + 9}}  {rate:>8.1f}{remark}")
        lines.append("")
        for pool, seconds in self._stages:
            needs = replace(pool, actors=self._actors(seconds))
            lines.append(f"Until its outputs are kept, it takes {needs} to keep up. These rates assume them.")
        if warm := found["warm_images_per_second"]:
            lines.append(f"With a warm cache, {warm:.1f} images/s, and auto gives the CPUs back.")
        if self.plan.gpus_each and self.job.train.compile:
            lines.append("These rates are without compiling. A run that compiles is faster, and needs more CPUs.")
        if largest := self.largest_micro_batch:
            how = "by trial" if self.plan.gpus_each else "estimated from the free memory"
            lines.append(f"Largest micro-batch that fits: {largest} ({how}). The job has {self.asked_micro_batch}.")
        link = "as given" if self.given_gbps else "as measured" if self.plan.workers > 1 else "assumed; see --link-gbps"
        cache = f"{size(found['cache_bytes'])} of cache" if found["cache_bytes"] else "nothing to cache"
        lines += [
            "",
            f"FORECAST, not a measurement: {self.draws:,} samples, {cache}, and "
            f"{size(self.gradient_bytes)} of gradients a step over {self.link_gbps:.3g} Gbit/s ({link})",
            f"{unit + 's':>7}   CPUs   batch  images/s       time      cost  batch for 90% scaling",
        ]
        for row in found["forecast"]:
            efficient = row["efficient_batch_size"] if row["workers"] > 1 else "-"
            cost = "-" if row["cost"] is None else f"{row['cost']:,.2f}"
            lines.append(
                f"{row['workers']:>7}{row['cpus']:>7}{row['batch_size']:>8}{row['images_per_second']:>10.1f}"
                f"{duration(row['seconds']):>11}{cost:>10}{efficient:>23}"
            )
        return "\n".join([*lines, "", f"Overrides to use: {' '.join(self.overrides)}"])
