"""The cache as the stages use it: the cache manager says where an entry lies, and each stage reads it for itself."""

from collections.abc import Container, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from orchestrator.cache.manager import CacheManager, CacheSettings
from orchestrator.cache.segments import EntryLocation
from orchestrator.errors import Outage

Key = tuple[str, bytes]
Found = bytes | EntryLocation


class Cache:
    def __init__(self, settings: CacheSettings, manager: CacheManager) -> None:
        self.settings, self.manager = settings, manager
        self._threads = ThreadPoolExecutor(64, "entries")

    def locate(self, wanted: Iterable[Key]) -> dict[Key, Found]:
        distinct = list(dict.fromkeys(wanted))
        answers = self.manager.find([(*key, False) for key in distinct]) if distinct else []
        return {key: answer for key, answer in zip(distinct, answers, strict=True) if answer}

    def read(self, wanted: Sequence[Key], found: Mapping[Key, Found], shared: Container[Key]) -> list[bytes | None]:
        return self.get([(*key, key in shared) for key in wanted])

    def get(self, wanted: Sequence[tuple[str, bytes, bool]]) -> list[bytes | None]:
        """The entry for each (kind, key, shared), or None. Entries that many samples share are read only once."""
        distinct = list(dict.fromkeys(wanted))
        answers = self.manager.find(distinct) if distinct else []
        spread = map if self.settings.folder.is_local else self._threads.map
        found = dict(zip(distinct, spread(self._read, answers), strict=True))
        # The cache manager judges what could not be read here: it may be damaged, or on a disk that only its node has.
        if failed := [request for request, data in found.items() if isinstance(data, EntryLocation)]:
            found.update(zip(failed, self.manager.find([(kind, key, True) for kind, key, _ in failed]), strict=True))
        return [data if isinstance(data := found[request], bytes) else None for request in wanted]

    def _read(self, answer: bytes | EntryLocation | None) -> bytes | EntryLocation | None:
        try:
            return answer.read(self.settings.folder) if isinstance(answer, EntryLocation) else answer
        except (OSError, Outage, ValueError):
            return answer
