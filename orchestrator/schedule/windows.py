"""An epoch's order of shards, cut into windows that are indexed and shuffled one at a time."""

from collections import defaultdict
from collections.abc import Sequence

from orchestrator.seeding import permutation, random_ints
from orchestrator.sources.base import Shard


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
