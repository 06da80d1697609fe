"""An epoch's order of shards, cut into windows that are indexed and shuffled one at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestrator.schedule.settings import Settings
from orchestrator.seeding import permutation, random_ints
from orchestrator.sources.base import Shard


class Visit(NamedTuple):
    """One pass over a shard's samples, or over some of them."""

    shard: int
    """Its number in the epoch's listing."""
    start: int = 0
    stop: int | None = None
    """With it, both count in the shard's listed samples, which may be an estimate."""
    ids: Sequence[str] | None = None
    """Only these samples, each as often as it is named."""

    def size(self, shard: Shard) -> int:
        return max(1, (self.stop or shard.samples) - self.start) if self.ids is None else len(self.ids)


def of_epoch(shards: Sequence[Shard], settings: Settings, epoch: int) -> list[list[Visit]]:
    visits = {Visit(at): one.repeats for at, one in enumerate(shards) if one.dataset not in settings.regularization}
    if len(visits) == len(shards):
        parts = shards
    else:
        wanted = sum(shards[visit.shard].samples * repeats for visit, repeats in visits.items())
        listed = sum(shards[visit.shard].samples for visit in visits)
        wanted -= wanted * min(listed, settings.holdout) // max(1, listed)  # the held-out ones are not drawn
        visits |= Counter(_regularization(shards, settings, epoch * wanted, wanted))
        parts = [_part(shards, visit, repeats) for visit, repeats in visits.items()]
    order, by_number = shard_order(parts, settings.seed, "shards", epoch), list(visits)
    numbers = cut(parts, order, settings.window_samples, settings.window_bytes)
    return [[by_number[number] for number in window] for window in numbers]


def of_visits(shards: Sequence[Shard], settings: Settings, visits: Sequence[Visit]) -> list[list[Visit]]:
    """Windows of just these, in their order."""
    parts = [_part(shards, visit, 1) for visit in visits]
    numbers = cut(parts, range(len(parts)), settings.window_samples, settings.window_bytes)
    return [[visits[number] for number in window] for window in numbers]


def _part(shards: Sequence[Shard], visit: Visit, repeats: int) -> Shard:
    return replace(shards[visit.shard], samples=visit.size(shards[visit.shard]), repeats=repeats)


def _regularization(shards: Sequence[Shard], settings: Settings, drawn: int, wanted: int) -> Iterator[Visit]:
    """The `wanted` samples that follow the first `drawn`, in an order of the regularisation images that repeats."""
    numbers = [at for at, one in enumerate(shards) if one.dataset in settings.regularization and one.samples]
    order = [numbers[at] for at in shard_order([shards[at] for at in numbers], settings.seed, "regularization")]
    start = drawn % max(1, sum(shards[at].samples for at in order))
    while order and wanted:
        for at in order:
            if (stop := min(shards[at].samples, start + wanted)) > start:
                yield Visit(at, start, stop)
                wanted -= stop - start
            start = max(0, start - shards[at].samples)


def shard_order(shards: Sequence[Shard], *key: int | str) -> list[int]:
    """Every shard's number, as often as it repeats, with each data set and each repeat spread over the epoch."""
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for number, shard in enumerate(shards):
        groups[shard.dataset, shard.repeats].append(number)
    placed = []
    for (dataset, repeats), members in groups.items():
        passes = [permutation(len(members), *key, dataset, repeats, again) for again in range(repeats)]
        order = [members[index] for one_pass in passes for index in one_pass]
        phase = random_ints(1, *key, dataset, repeats, "phase")[0] / 2**64
        placed += [((position + phase) / len(order), number) for position, number in enumerate(order)]
    return [number for _, number in sorted(placed)]


def cut(shards: Sequence[Shard], order: Sequence[int], max_samples: int, max_bytes: int) -> list[list[int]]:
    """Windows of about equal size, so that the last is no sliver of mostly padding.

    Only sequential shards count by their bytes. Others are read sample by sample, and cost only their index.
    """
    sizes = [
        max(shards[number].samples / max_samples, shards[number].bytes / max_bytes if shards[number].sequential else 0)
        for number in order
    ]
    total = sum(sizes)
    if total <= 1 + 1e-9:
        return [sorted(order)]
    count = int(total) + 1
    windows: dict[int, list[int]] = defaultdict(list)
    before = 0.0
    for number, size in zip(order, sizes, strict=True):
        windows[min(count - 1, int((before + size / 2) / total * count))].append(number)
        before += size
    return [sorted(window) for window in windows.values()]
