"""The first stage: the schedule, as blocks of batch specs for the actors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import cache_keys
from orchestrator.loading.index import Indexes, schedule_of
from orchestrator.loading.micro_steps import Block, BlockSize, MicroStep, group_blocks, split_steps, weight_of
from orchestrator.schedule import BatchSpec, Cursor, SampleDraw, Schedule, Step
from orchestrator.schedule.steps import Findings
from orchestrator.sources.reader import Reader

_REMEMBERED_KEYS = 200_000  # far more than are ever on their way to the cache


def sample_blocks(
    config: StreamConfig,
    reader: Reader,
    cache: Cache | None,
    cursor: Cursor,
    workers: int,
    size: Callable[[], BlockSize],
    with_holdout: bool = True,
    indexes: Indexes | None = None,
) -> Iterator[list[Block]]:
    side, width = max(config.data.resolutions), 4 if config.precisions[0] == "fp32" else 2
    entry_bytes = {kind: width * spec.values(side) for kind, spec in config.encoders.items()}
    of_images = sum(entry_bytes.pop(kind) for kind in config.image_kinds)
    weigh = partial(weight_of, text_bytes=sum(entry_bytes.values()), latent_bytes=of_images / side**2)
    if not config.filling:
        schedule = schedule_of(config, reader, cache, indexes)
        return group_blocks(split_steps(schedule, cursor, workers, with_holdout), size, weigh)
    assert cache is not None
    endless = replace(config, settings=replace(config.settings, steps=1 << 62, epochs=None))
    misses = _Misses(config, reader, cache).micro_steps(schedule_of(endless, reader, cache, indexes))
    return group_blocks(([micro_step] for micro_step in misses), size, weigh)


class _Misses:
    """What the job's run would encode, and at least one epoch, without what the cache has."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache) -> None:
        self._config, self._reader, self._cache = config, reader, cache
        self._scheduled: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def micro_steps(self, schedule: Schedule) -> Iterator[MicroStep]:
        try:
            yield from self._micro_steps(None, schedule.holdout)
            for step in schedule.steps():
                brief = replace(step, micro_batches=(), findings=Findings(skipped=step.findings.skipped))
                yield from self._micro_steps(brief, step.micro_batches)
                settings, after = self._config.settings, step.after
                if after.epoch >= (settings.epochs or 1) and after.step >= (settings.steps or 0):
                    return
        except (JobError, RunError) as error:
            yield MicroStep(error=error)

    def _micro_steps(self, step: Step | None, batches: Sequence[BatchSpec]) -> Iterator[MicroStep]:
        if step and step.skipped:
            yield MicroStep(step, -1)
        for position, batch in enumerate(batches):
            if draws := self._uncached_draws(batch):
                yield MicroStep(
                    step and replace(step, findings=Findings()), position, spec=BatchSpec(batch.bucket, draws)
                )

    def _uncached_draws(self, batch: BatchSpec) -> list[SampleDraw]:
        config, writes = self._config, self._cache.settings.writes
        if config.stages.rewrites_captions:  # only the actors learn these keys, and they too pass over what is cached
            return list(batch.draws)
        keys = [cache_keys(config, self._reader, draw, batch.bucket) for draw in batch.draws]
        keys = [[key for key in own if key[0] in writes] for own in keys]
        asked = [key for own in keys for key in own if key not in self._scheduled]
        cached = dict(zip(asked, self._cache.manager.has(asked) if asked else [], strict=True))
        draws = []
        for draw, own in zip(batch.draws, keys, strict=True):
            if any(key not in self._scheduled and not cached.get(key, True) for key in own):
                draws.append(draw)
            self._scheduled.update(dict.fromkeys(own))
        while len(self._scheduled) > _REMEMBERED_KEYS:
            self._scheduled.popitem(last=False)
        return draws
