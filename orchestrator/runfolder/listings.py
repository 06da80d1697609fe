"""The listings that a run has trained from. Checkpoints name them by their keys."""

import zlib
from contextlib import suppress

from orchestrator.sources.listing import Listing
from orchestrator.storage import Location


class Listings:
    def __init__(self, first: Location) -> None:
        self._first, self._later = first, first.parent / "listings"

    def read(self, key: str) -> Listing | None:
        """None for one that is missing or damaged. A checkpoint without a `DataState` gives a fingerprint."""
        for file in (self._later / f"{key}.json.gz", self._first):
            with suppress(OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError):
                listing = Listing.from_bytes(file.read())
                if key in (listing.key, listing.fingerprint):
                    return listing
        return None

    def add(self, listing: Listing, is_first: bool) -> None:
        (self._first if is_first else self._later / f"{listing.key}.json.gz").write(listing.to_bytes())
