"""One way to reach files, on a local disk or in an object store. Nothing here appends to or renames an object."""

from orchestrator.storage.backend import Entry
from orchestrator.storage.location import Location, is_uri

__all__ = ["Entry", "Location", "is_uri"]
