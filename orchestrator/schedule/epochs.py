"""Each epoch's windows, and their samples as the data has them now.

An epoch is cut from the listing that was the newest when it began. Where the data has been listed again since, the
epoch keeps its windows, and finds their samples by id in the newer listing.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, repeat
from operator import is_
from typing import NamedTuple

from orchestrator import registry
from orchestrator.errors import JobError
from orchestrator.schedule import windows
from orchestrator.schedule.draws import Batcher, BatchSpec, Candidate, rows_of
from orchestrator.schedule.settings import Settings
from orchestrator.schedule.state import DataState, Member, Window
from orchestrator.schedule.windows import Visit
from orchestrator.seeding import permutation, seed_for
from orchestrator.sources.base import FILTERED, Sample, Shard
from orchestrator.sources.changes import Earlier

Index = Callable[[Sequence[Shard]], Sequence[Sequence[Sample]]]
"""Gives each shard's samples, unusable ones included."""
_GONE = "it is gone from the data"
_NO_SHARD = Shard("", 0, 0, b"")


class Span(NamedTuple):
    """A window, and the part of its epoch that it stands for."""

    visits: Sequence[Visit]
    start: float
    length: float
    total: int


class Found(NamedTuple):
    """A sample that a visit came to."""

    number: int
    """Of the visit's shard."""
    position: int
    sample: Sample
    shard: Shard
    """The one that holds it now."""


class Opened(NamedTuple):
    window: Window
    batches: list[BatchSpec]
    """With a draw for every member. One that is no longer usable has its reason in `Sample.skipped`."""
    found: list[Found]


class Epochs:
    def __init__(
        self, settings: Settings, shards: Sequence[Shard], index: Index, state: DataState, earlier: Earlier | None
    ) -> None:
        """`earlier` is the listing of the state's epoch, if that is not the one with `shards`."""
        self._settings, self._shards, self._index, self._state, self._earlier = settings, shards, index, state, earlier
        self._batcher = Batcher(settings)
        self._ahead: dict[tuple[int, int], tuple[Sequence[Sequence[Sample]], Opened]] = {}

    def listed(self, epoch: int) -> Sequence[Shard]:
        return earlier.shards if (earlier := self._earlier_in(epoch)) else self._shards

    def spans(self, epoch: int) -> list[Span]:
        cut = windows.of_epoch(self.listed(epoch), self._settings, epoch)
        spans = [Span(visits, number, 1, len(cut)) for number, visits in enumerate(cut)]
        for number, done, others in self._state.replacements if epoch == self._state.epoch else ():
            _, start, length, total = spans[number]
            start, length = start + length * done, length * (1 - done) / len(others)
            spans[number : number + 1] = [
                Span(one, start + at * length, length, total) for at, one in enumerate(others)
            ]
        return spans

    def shards_of(self, epoch: int, visits: Sequence[Visit]) -> list[Shard]:
        """Those that must be indexed for them."""
        numbers = dict.fromkeys(number for visit in visits for number, _ in self._holders(epoch, visit.shard))
        return [self._shards[number] for number in numbers]

    def open(self, epoch: int, number: int, visits: Sequence[Visit], under_way: bool = False) -> Opened:
        """A window that is `under_way` keeps the members that it had."""
        indexes = self._index(self.shards_of(epoch, visits))
        before, opened = self._ahead.get((epoch, number), ((), None))
        self._ahead = {place: one for place, one in self._ahead.copy().items() if place > (epoch, number)}
        if opened and not under_way and all(map(is_, before, indexes)):
            return opened
        return self._open(epoch, number, visits, indexes, under_way)

    def open_ahead(
        self, epoch: int, number: int, visits: Sequence[Visit], indexes: Sequence[Sequence[Sample]]
    ) -> list[BatchSpec]:
        """For another thread. `indexes` are of `shards_of` the visits. `open` takes this work over if they hold."""
        opened = self._open(epoch, number, visits, indexes, False)
        self._ahead[epoch, number] = indexes, opened
        return opened.batches

    def _open(
        self, epoch: int, number: int, visits: Sequence[Visit], indexes: Sequence[Sequence[Sample]], under_way: bool
    ) -> Opened:
        held_out, found = {one.id for one in self.held_out}, self._found(epoch, visits, indexes)
        if under_way and (window := self._state.window) and window[:2] == (epoch, number):
            damage = {one.number: one.sample.skipped for one in found if one.sample.is_rest}
            candidates = _candidates(window.members, {one.sample.id: one[2:] for one in found}, damage)
        else:
            left_out = held_out | self._state.unusable if under_way else held_out
            usable = [one for one in found if not one.sample.skipped and one.sample.id not in left_out]
            numbers, _, samples, shards = zip(*usable, strict=True) if usable else [()] * 4
            shapes = self._shapes(samples, shards)
            candidates = rows_of(Candidate, samples, shards, zip(*shapes, strict=True))
            window = Window(epoch, number, rows_of(Member, numbers, [one.id for one in samples], *shapes))
        return Opened(window, self._batcher.shuffled(candidates, epoch, number), found)

    def _shapes(self, samples: Sequence[Sample], shards: Sequence[Shard]) -> list[Sequence[object]]:
        """A column for each part of their `Shape`s."""
        settings, images = self._settings, [sample.fields["image"] for sample in samples]
        if settings.other_transforms or settings.clips or any(registry.REFERENCES[0] in one.fields for one in samples):
            shapes = [Candidate.of(*pair, settings).shape for pair in zip(samples, shards, strict=True)]
            return list(zip(*shapes, strict=True))
        sides = [one.width for one in images], [one.height for one in images]
        return [*sides, *([plain] * len(images) for plain in (0, (), 1))]

    def undrawn(self, window: Window, batch: int) -> list[str]:
        """The ids in a window's micro-batches from that one on. It reads nothing."""
        batches = self._batcher.shuffled(_candidates(window.members, {}, {}), window.epoch, window.number)
        return [draw.sample.id for one in batches[batch:] for draw in one.draws]

    @property
    def held_out(self) -> Sequence[Member]:
        return self._holdout[0] if self._state.holdout is None else self._state.holdout

    @cached_property
    def holdout(self) -> list[BatchSpec]:
        if self._state.holdout is None:
            return self._batcher.centred(self._holdout[1])
        shards = [self._shards[at] for at in dict.fromkeys(one.shard for one in self.held_out) if at >= 0]
        indexes = zip(shards, self._index(shards) if shards else (), strict=True)
        candidates = _candidates(
            self.held_out, {one.id: (one.for_holdout, shard) for shard, samples in indexes for one in samples}, {}
        )
        return [usable for batch in self._batcher.centred(candidates) if (usable := without_skipped(batch)).draws]

    @cached_property
    def _holdout(self) -> tuple[list[Member], list[Candidate]]:
        """From the first shards of a seeded order, in the listing that a checkpoint without a holdout had."""
        settings, shards = self._settings, self.listed(self._state.epoch)
        if not settings.holdout:
            return [], []
        order = permutation(len(shards), settings.seed, "holdout")
        order = [at for at in order if shards[at].dataset not in settings.regularization]
        candidates: list[Found] = []
        while order and len(candidates) <= settings.holdout:
            # Neighbouring files resemble each other, so several shards contribute, up to half a window.
            taken = [order.pop()]
            while order and len(taken) < 16 and self._fits_half_a_window([shards[at] for at in (*taken, order[-1])]):
                taken.append(order.pop())
            found = self._found(self._state.epoch, [Visit(at) for at in taken], None)
            candidates += [one._replace(sample=own) for one in found if not (own := one.sample.for_holdout).skipped]
        if len(candidates) <= settings.holdout:
            cause = f"validation.holdout is {settings.holdout}, but the data has {len(candidates)} usable samples"
            raise JobError(f"{cause}, which leaves none to train on. Lower it.")
        candidates.sort(key=lambda one: seed_for(settings.seed, "holdout", one.sample.id))
        chosen = [Candidate.of(one.sample, one.shard, settings) for one in candidates[: settings.holdout]]
        numbers = {(shard.dataset, shard.name): at for at, shard in enumerate(self._shards)}
        return [Member(numbers[shard.dataset, shard.name], one.id, *shape) for one, shard, shape in chosen], chosen

    def _fits_half_a_window(self, shards: Sequence[Shard]) -> bool:
        sequential_bytes = sum(shard.bytes for shard in shards if shard.sequential)
        samples = sum(shard.samples for shard in shards)
        return 2 * samples <= self._settings.window_samples and 2 * sequential_bytes <= self._settings.window_bytes

    def _earlier_in(self, epoch: int) -> Earlier | None:
        return self._earlier if self._earlier and (self._earlier.lasts or epoch == self._state.epoch) else None

    def _holders(self, epoch: int, number: int) -> Sequence[tuple[int, Collection[str] | None]]:
        return earlier.holders[number] if (earlier := self._earlier_in(epoch)) else [(number, None)]

    def _found(self, epoch: int, visits: Sequence[Visit], indexes: Sequence[Sequence[Sample]] | None) -> list[Found]:
        shards = self.shards_of(epoch, visits)
        indexes = self._index(shards) if indexes is None else indexes
        by_name = {(shard.dataset, shard.name): samples for shard, samples in zip(shards, indexes, strict=True)}
        return [one for visit in visits for one in self._find(epoch, visit, by_name)]

    def _find(self, epoch: int, visit: Visit, indexes: dict[tuple[int, str], Sequence[Sample]]) -> Iterable[Found]:
        if visit == Visit(visit.shard) and not self._earlier_in(epoch):  # as nearly always, all of one shard
            shard = self._shards[visit.shard]
            return rows_of(Found, repeat(visit.shard), count(), indexes[shard.dataset, shard.name], repeat(shard))
        return self._find_some(epoch, visit, indexes)

    def _find_some(self, epoch: int, visit: Visit, indexes: dict[tuple[int, str], Sequence[Sample]]) -> Iterator[Found]:
        held = [
            (sample, shard)
            for number, ids in self._holders(epoch, visit.shard)
            for shard in [self._shards[number]]
            for sample in indexes[shard.dataset, shard.name]
            if ids is None or sample.id in ids or sample.is_rest
        ]
        if visit.ids is not None:
            yield from _named(visit.shard, Counter(visit.ids), held)
            return
        start, stop = visit.start, len(held)
        if visit.stop is not None:
            listed = self.listed(epoch)[visit.shard].samples
            start, stop = start * len(held) // listed, visit.stop * len(held) // listed
        for position, (sample, shard) in enumerate(held):
            if sample.is_rest or start <= position < stop:
                yield Found(visit.shard, max(start, position), sample, shard)  # it may break off before `start`


def _named(number: int, times: Counter[str], held: Sequence[tuple[Sample, Shard]]) -> Iterator[Found]:
    """A shard that breaks off loses only the named samples here, as another visit stands for the rest of it."""
    for position, (sample, shard) in enumerate(held):
        if sample.is_rest:
            yield from (Found(number, position, sample._replace(id=name, lost=0), shard) for name in times.elements())
        else:
            yield from [Found(number, position, sample, shard)] * times.pop(sample.id, 0)


def without_skipped(batch: BatchSpec) -> BatchSpec:
    return batch._replace(draws=[draw for draw in batch.draws if not draw.sample.skipped])


def is_error(sample: Sample) -> bool:
    """Whether it is skipped, and not because the user left it out."""
    return bool(sample.skipped) and sample.skipped not in (FILTERED, _GONE)


def _candidates(
    members: Sequence[Member], found: Mapping[str, tuple[Sample, Shard]], damage: Mapping[int, str | None]
) -> list[Candidate]:
    """`damage` has the shards that broke off, and so took their members with them."""

    def absent(member: Member) -> tuple[Sample, Shard]:
        return Sample(member.id, (), 0, {}, damage.get(member.shard, _GONE)), _NO_SHARD

    return [Candidate(*found.get(one.id) or absent(one), one[2:]) for one in members]
