"""Which shard server has which sequential shard. It is bookkeeping only, and knows nothing of Ray."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from orchestrator.sources.base import Shard
from orchestrator.sources.shard_cache import Key, key_of

SHARDS_AHEAD = 2
"""For each server, beyond the next window: one that it is reading, and one to go on with."""
_ACTORS_EACH_SERVER = 8
_MOST_ON_A_NODE = 8


class Slot(NamedTuple):
    """A server's place. One that is lost has a successor in the same."""

    node: str
    number: int


class Size(NamedTuple):
    bytes: int = 0
    samples: int = 0


class _Assigned(NamedTuple):
    slot: Slot
    size: Size
    placement: int
    epoch: int


class Assignment:
    """A new shard goes to the server that has been given the fewest bytes for its decoding actors.

    Shards are forgotten in the order in which the schedule came to them. By last use, those that were read ahead
    would go first.
    """

    def __init__(self, kept: Size, largest: Size) -> None:
        """`kept` is what a reader would keep that reads one window ahead, apart from the blocks under way."""
        self._kept, self._largest, self._lead = kept, largest, Size()
        self.actors: dict[Slot, float] = {}
        self._given, self._placement = Counter[Slot](), 0
        self._shards: OrderedDict[Key, _Assigned] = OrderedDict()
        self._total, self._epoch = Size(), -1

    def place(self, actors: Mapping[str, int], lead: Size) -> None:
        """`actors` are by node, and `lead` may be scheduled and unread. No shard moves yet."""
        servers = {node: min(_MOST_ON_A_NODE, -(-number // _ACTORS_EACH_SERVER)) for node, number in actors.items()}
        slots = [Slot(node, number) for node, count in servers.items() for number in range(count)]
        shares = {slot: actors[slot.node] / servers[slot.node] for slot in sorted(slots, key=lambda one: one[::-1])}
        self._lead = lead
        if shares != self.actors:
            self.actors, self._given, self._placement = shares, Counter(), self._placement + 1

    def slot_of(self, shard: Shard) -> Slot:
        if key_of(shard) not in self._shards:
            self._add(shard, self._emptiest(shard))
        return self._shards[key_of(shard)].slot

    def renew(self, shards: Iterable[Shard], epoch: int) -> None:
        """A coming window has these. Those kept since an earlier epoch, and from another pool, are shared out anew."""
        self._epoch = epoch
        for shard in shards:
            if (known := self._shards.get(key_of(shard))) is None:
                continue
            if known.placement == self._placement or known.epoch == epoch:
                self._shards[key_of(shard)] = known._replace(epoch=epoch)
                self._shards.move_to_end(key_of(shard))
                continue
            self._remove(key_of(shard))
            other = self._emptiest(shard)
            stays = known.slot in self.actors and self._load(known.slot) < self._load(other, shard.bytes)
            self._add(shard, known.slot if stays else other)

    def forget(self, slot: Slot) -> None:
        for key in self.by_slot().get(slot, ()):
            self._remove(key)

    def by_slot(self) -> dict[Slot, set[Key]]:
        held: dict[Slot, set[Key]] = {}
        for key, one in self._shards.items():
            held.setdefault(one.slot, set()).add(key)
        return held

    def trim(self) -> None:
        servers = len(self.actors.keys() | self.by_slot().keys())
        most = [
            kept + lead + kept // 4 + SHARDS_AHEAD * servers * largest
            for kept, lead, largest in zip(self._kept, self._lead, self._largest, strict=True)
        ]
        while self._total.bytes > most[0] or self._total.samples > most[1]:
            self._remove(next(iter(self._shards)))

    def _load(self, slot: Slot, more: float = 0) -> float:
        return (self._given[slot] + more) / self.actors[slot]

    def _emptiest(self, shard: Shard) -> Slot:
        return min(self.actors, key=lambda slot: self._load(slot, shard.bytes / 2))

    def _add(self, shard: Shard, slot: Slot) -> None:
        self._shards[key_of(shard)] = _Assigned(slot, Size(shard.bytes, shard.samples), self._placement, self._epoch)
        self._given[slot] += max(1, shard.bytes)
        self._total = Size(self._total.bytes + shard.bytes, self._total.samples + shard.samples)

    def _remove(self, key: Key) -> None:
        size = self._shards.pop(key).size
        self._total = Size(self._total.bytes - size.bytes, self._total.samples - size.samples)
