"""The first stage: the schedule, as rounds of orders for the actors."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from orchestrator.errors import JobError, RunError
from orchestrator.schedule import Cursor, MicroBatch, Schedule, Step, Visit
from orchestrator.sources.reader import Reader
from orchestrator.stream.cache.client import Cache
from orchestrator.stream.decode import keys_of
from orchestrator.stream.index import schedule_of
from orchestrator.stream.plan import Plan
from orchestrator.stream.turns import Pace, Turn, dealt, rounds, weight_of

_REMEMBERED_ORDERS = 200_000  # far more than are ever on their way to the cache


def orders(
    plan: Plan,
    reader: Reader,
    cache: Cache | None,
    cursor: Cursor,
    workers: int,
    pace: Callable[[], Pace],
    with_holdout: bool = True,
) -> Iterator[list[list[Turn]]]:
    weigh = partial(weight_of, text_bytes=2 * plan.family.text_values if plan.family else 0)
    if not plan.filling:
        return rounds(dealt(schedule_of(plan, reader, cache), cursor, workers, with_holdout), pace, weigh)
    assert cache is not None
    endless = replace(plan, settings=replace(plan.settings, steps=1 << 62, epochs=None))
    gaps = _Gaps(plan, reader, cache).turns(schedule_of(endless, reader, cache))
    return rounds(([turn] for turn in gaps), pace, weigh)


class _Gaps:
    """What the job's run would encode, and at least one epoch, without what the cache has."""

    def __init__(self, plan: Plan, reader: Reader, cache: Cache) -> None:
        self._plan, self._reader, self._cache = plan, reader, cache
        self._kinds = [kind for kind in plan.kinds if kind in cache.settings.writes]
        self._ordered: OrderedDict[tuple[str, bytes], None] = OrderedDict()

    def turns(self, schedule: Schedule) -> Iterator[Turn]:
        try:
            yield from self._turns(None, schedule.holdout)
            for step in schedule.steps():
                yield from self._turns(replace(step, micro_batches=()), step.micro_batches)
                settings, after = self._plan.settings, step.after
                if after.epoch >= (settings.epochs or 1) and after.step >= (settings.steps or 0):
                    return
        except (JobError, RunError) as fault:
            yield Turn(fault=fault)

    def _turns(self, step: Step | None, batches: Sequence[MicroBatch]) -> Iterator[Turn]:
        if step and step.skipped:
            yield Turn(step, -1)
        for position, batch in enumerate(batches):
            if visits := self._lacking(batch):
                yield Turn(step and replace(step, skipped=()), position, order=MicroBatch(batch.bucket, visits))

    def _lacking(self, batch: MicroBatch) -> list[Visit]:
        stages = self._plan.stages
        if stages.rewrites_captions:  # only the actors learn these keys, and they too pass over what is cached
            return list(batch.visits)
        keys = [list(keys_of(self._reader, stages, self._kinds, one, batch.bucket).items()) for one in batch.visits]
        asked = [key for own in keys for key in own if key not in self._ordered]
        cached = dict(zip(asked, self._cache.keeper.has(asked) if asked else [], strict=True))
        visits = []
        for visit, own in zip(batch.visits, keys, strict=True):
            if any(key not in self._ordered and not cached.get(key, True) for key in own):
                visits.append(visit)
            self._ordered.update(dict.fromkeys(own))
        while len(self._ordered) > _REMEMBERED_ORDERS:
            self._ordered.popitem(last=False)
        return visits
