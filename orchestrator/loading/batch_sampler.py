"""The first stage: the schedule, as blocks of batch specs for the actors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.cache.client import Cache
from orchestrator.errors import JobError, RunError
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.decode import cache_keys
from orchestrator.loading.index import Indexes, schedule_of
from orchestrator.loading.micro_steps import (
    Block,
    BlockSize,
    MicroStep,
    Steps,
    group_blocks,
    in_turn,
    split_steps,
    weight_of,
)
from orchestrator.loading.model_stages.lookahead import LocalPools, ModelStages, StagedSchedule
from orchestrator.schedule import BatchSpec, Cursor, SampleDraw, Settings, Step
from orchestrator.schedule.steps import Findings
from orchestrator.sources.base import FILTERED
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
    stages: ModelStages | None = None,
) -> Iterator[list[Block]]:
    """Without `stages`, any model stages run in this process."""
    side, width = max(config.data.resolutions), 4 if config.precisions[0] == "fp32" else 2
    entry_bytes = {kind: width * spec.values(side) for kind, spec in config.encoders.items()}
    of_images = sum(entry_bytes.pop(kind) for kind, spec in config.encoders.items() if not spec.reads_captions)
    pixels = side**2 * max(config.data.frame_counts, default=1)
    weigh = partial(weight_of, text_bytes=sum(entry_bytes.values()), latent_bytes=of_images / pixels)
    endless = replace(config, settings=replace(config.settings, steps=1 << 62, epochs=None))
    schedule: Steps = schedule_of(endless if config.filling else config, reader, cache, indexes)
    schedule = _UntilFilled(schedule, config.settings, int(config.fills_an_epoch)) if config.filling else schedule
    if config.stages.models:
        stages = stages or ModelStages(config, reader, LocalPools(config, reader))
        schedule = StagedSchedule(schedule, stages)
    if config.filling:
        assert cache is not None
        misses = _Misses(config, reader, cache).micro_steps(schedule)
        return group_blocks(([[micro_step]] for micro_step in misses), size, weigh)
    groups = split_steps(schedule, cursor, workers, with_holdout, config.dealer or in_turn)
    return group_blocks(_with_timings(groups, stages) if stages else groups, size, weigh)


def _with_timings(groups: Iterator[list[Block]], stages: ModelStages) -> Iterator[list[Block]]:
    for blocks in groups:
        stages.take_timings().share_among([one for block in blocks for one in block])
        yield blocks


@dataclass
class _UntilFilled:
    """An endless schedule, for as long as the job's run would go, and for at least some epochs."""

    endless: Steps
    settings: Settings
    least_epochs: int

    @property
    def holdout(self) -> Sequence[BatchSpec]:
        return self.endless.holdout

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        for step in self.endless.steps(cursor):
            yield step
            epochs, steps = self.settings.epochs or self.least_epochs, self.settings.steps or 0
            if step.after.epoch >= epochs and step.after.step >= steps:
                return


class _Misses:
    """What a schedule would encode, without what the cache has."""

    def __init__(self, config: StreamConfig, reader: Reader, cache: Cache) -> None:
        self._config, self._reader, self._cache = config, reader, cache
        self._scheduled: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def micro_steps(self, schedule: Steps) -> Iterator[MicroStep]:
        try:
            yield from self._micro_steps(None, schedule.holdout)
            for step in schedule.steps(Cursor()):
                brief = replace(step, micro_batches=(), findings=Findings(skipped=step.findings.skipped))
                yield from self._micro_steps(brief, step.micro_batches)
        except (JobError, RunError) as error:
            yield MicroStep(error=error)

    def _micro_steps(self, step: Step | None, batches: Sequence[BatchSpec]) -> Iterator[MicroStep]:
        if step and step.skipped:
            yield MicroStep(step, -1)
        for position, batch in enumerate(batches):
            kept = batch._replace(draws=[draw for draw in batch.draws if draw.sample.skipped != FILTERED])
            if draws := self._uncached_draws(kept):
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
