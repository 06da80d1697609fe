"""What a job and its listing say of the cache misses to come, for the time left."""

import math
from collections import Counter

from orchestrator.cache import policy
from orchestrator.job.data import PAIRED_FIELDS
from orchestrator.schedule.held_out import training_of
from orchestrator.telemetry.time_left import Draws, Entries, Workload
from orchestrator.training.config import WorkerConfig


def workload_of(config: WorkerConfig) -> Workload:
    job, stream, cache = config.job, config.stream, config.stream.cache
    sets, samples, draws = job.data.sets, Counter[int](), dict[int, float]()
    for shard in training_of(stream.listing).shards:
        samples[shard.dataset] += shard.samples
        draws[shard.dataset] = draws.get(shard.dataset, 0) + shard.samples * shard.repeats
    # An epoch draws as many regularisation images as others.
    regular = {number: one for number, one in draws.items() if sets[number].regularization}
    if total := sum(regular.values()):
        draws |= {number: one * (sum(draws.values()) - total) / total for number, one in regular.items()}

    def entries(variants: list[int], kept: float) -> Entries:
        alike = Counter[tuple[float, int]]()  # each step's estimate goes through all that are left
        for at, size in samples.items():
            if size:
                alike[float(f"{draws[at] / size:.12g}"), variants[at]] += size
        return Entries([Draws(size, *kind) for kind, size in alike.items()], kept)

    room = 0.0
    if cache and "latents" in cache.writes:
        needed = policy.forecast(job, config.family, stream.listing, stream.precisions[0])["latents"]
        room = min(1.0, cache.max_bytes / max(1, needed))
    rewritings = math.prod(stage.variants or 1 for stage in job.data.stages if stage.caption)
    captions = [rewritings * one.caption_forms for one in sets]
    is_paired = any(getattr(one, field) or one.conditioning for one in sets for field in PAIRED_FIELDS)
    return Workload(
        sum(draws.values()),
        entries([policy.variants_of(job, one) for one in sets], room),
        entries(captions, float(bool(cache and "text" in cache.writes))),
        entries([1] * len(sets), 1) if stream.stages.models else Entries(),
        is_paired and job.resources.encoders == "trainer",
        job.validation.every,
    )
