"""What compiling each kind of block has cost and saved, and which kind the rest of a run repays next."""

import hashlib
import json
import os
import uuid
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orchestrator.models.compiling import cache_folder

RISKED_SHARE = 0.15
"""Of the time that is left: the most that goes into compiling blocks whose gain has not been measured."""
LEAST_SECONDS = 20.0
"""Before anything is measured, a run must be able to risk this. It also bounds a cost that the cache will lower."""


class Measured(NamedTuple):
    share: float
    """Of the time in the plain model's blocks."""
    cold: float | None = None
    """The seconds that training paused for the first compile."""
    warm: float | None = None
    """The same for the latest one from the compile cache."""
    saves: float = 0.0
    """A fraction of the plain pass."""

    def after(self, seconds: float, saves: float) -> "Measured":
        return self._replace(saves=saves, **{"cold" if self.cold is None else "warm": seconds})


Kinds = Mapping[str, Measured]


def profits(kinds: Kinds, left: float, spent: float, done: Collection[str] = ()) -> dict[str, float]:
    """The seconds to be gained from each kind that is worth compiling, in the order of their time.

    `left` is the time that plain passes would still take. A kind that was never compiled is taken to be like the rest.
    """
    tried = [one for one in kinds.values() if one.cold is not None]
    new_cost = sum(one.cold or 0 for one in tried) / len(tried) if tried else LEAST_SECONDS
    speedup = sum(max(0, one.saves) for one in tried) / sum(one.share for one in tried) if tried else 1
    found = {}
    for name, one in sorted(kinds.items(), key=lambda named: -named[1].share):
        if one.cold is not None:
            found[name] = one.saves * left - (min(one.cold, LEAST_SECONDS) if one.warm is None else one.warm)
        elif spent + new_cost <= RISKED_SHARE * left:
            found[name] = speedup * one.share * left - new_cost
    return {name: seconds for name, seconds in found.items() if seconds > 0 and name not in done}


def is_worth_trying(kinds: Kinds, left: float, checking: float) -> bool:
    """`checking` is what comparing and capturing all buckets again will cost."""
    return sum(profits(kinds or {"": Measured(1)}, left, checking).values()) > checking


class Record:
    """It lies in the compile cache, and so is lost with the code whose cost it gives."""

    def __init__(self, *subject: object) -> None:
        self._name = hashlib.sha256(repr(subject).encode()).hexdigest()[:16]

    @property
    def path(self) -> Path:
        return cache_folder() / "measured" / f"{self._name}.json"

    def read(self) -> dict[str, Measured]:
        try:
            rows = json.loads(self.path.read_text())
            kinds = {name: Measured(**row) for name, row in rows.items()}
            profits(kinds, 1e9, 0)  # raises unless they are numbers
        except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError):
            return {}
        return kinds

    def write(self, kinds: Kinds) -> None:
        with suppress(OSError):  # the next run measures again
            self.path.parent.mkdir(parents=True, exist_ok=True)
            partial = self.path.with_suffix(f".{uuid.uuid4().hex}")
            partial.write_text(json.dumps({name: one._asdict() for name, one in kinds.items()}, indent=1))
            os.replace(partial, self.path)
