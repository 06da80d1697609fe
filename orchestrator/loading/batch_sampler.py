"""The first stage: the schedule, as rounds of orders for the actors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import keys_of
from orchestrator.loading.index import schedule_of
from orchestrator.loading.micro_steps import BlockSize, MicroStep, block_groups, split_steps, weight_of
from orchestrator.schedule import BatchSpec, Cursor, SampleDraw, Schedule, Step
from orchestrator.sources.reader import Reader

_REMEMBERED_ORDERS = 200_000  # far more than are ever on their way to the cache


def orders(
    config: StreamConfig,
    reader: Reader,
    cache: Cache | None,
    cursor: Cursor,
    workers: int,
    block_size: Callable[[], BlockSize],
    with_holdout: bool = True,
) -> Iterator[list[list[MicroStep]]]:
    weigh = partial(weight_of, text_bytes=2 * config.family.text_values if config.family else 0)
    if not config.filling:
        return block_groups(
            split_steps(schedule_of(config, reader, cache), cursor, workers, with_holdout), block_size, weigh
        )
    assert cache is not None
    endless = replace(config, settings=replace(config.settings, steps=1 << 62, epochs=None))
    gaps = _Gaps(config, reader, cache).micro_steps(schedule_of(endless, reader, cache))
    return block_groups(([micro_step] for micro_step in gaps), block_size, weigh)


class _Gaps:
    """What the job's run would encode, and at least one epoch, without what the cache has."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache) -> None:
        self._config, self._reader, self._cache = config, reader, cache
        self._kinds = [kind for kind in config.kinds if kind in cache.settings.writes]
        self._ordered: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def micro_steps(self, schedule: Schedule) -> Iterator[MicroStep]:
        try:
            yield from self._micro_steps(None, schedule.holdout)
            for step in schedule.steps():
                yield from self._micro_steps(replace(step, micro_batches=()), step.micro_batches)
                settings, after = self._config.settings, step.after
                if after.epoch >= (settings.epochs or 1) and after.step >= (settings.steps or 0):
                    return
        except (JobError, RunError) as error:
            yield MicroStep(error=error)

    def _micro_steps(self, step: Step | None, batches: Sequence[BatchSpec]) -> Iterator[MicroStep]:
        if step and step.skipped:
            yield MicroStep(step, -1)
        for position, batch in enumerate(batches):
            if draws := self._lacking(batch):
                yield MicroStep(step and replace(step, skipped=()), position, spec=BatchSpec(batch.bucket, draws))

    def _lacking(self, batch: BatchSpec) -> list[SampleDraw]:
        stages = self._config.stages
        if stages.rewrites_captions:  # only the actors learn these keys, and they too pass over what is cached
            return list(batch.draws)
        keys = [list(keys_of(self._reader, stages, self._kinds, one, batch.bucket).items()) for one in batch.draws]
        asked = [key for own in keys for key in own if key not in self._ordered]
        cached = dict(zip(asked, self._cache.manager.has(asked) if asked else [], strict=True))
        draws = []
        for draw, own in zip(batch.draws, keys, strict=True):
            if any(key not in self._ordered and not cached.get(key, True) for key in own):
                draws.append(draw)
            self._ordered.update(dict.fromkeys(own))
        while len(self._ordered) > _REMEMBERED_ORDERS:
            self._ordered.popitem(last=False)
        return draws
