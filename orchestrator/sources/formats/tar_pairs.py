"""The references and masks among a tar's members: by a suffix, in a folder, or named by a table inside."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from orchestrator.errors import Unusable
from orchestrator.job import DataSet
from orchestrator.sources import pairs
from orchestrator.sources.base import ImageRef
from orchestrator.sources.formats import matching
from orchestrator.sources.formats.matching import Candidates, Matches
from orchestrator.sources.formats.metadata import Metadata
from orchestrator.sources.formats.paths import is_image


class TarPairs:
    """It is false for a data set with neither `data.references` nor a file for `data.mask`."""

    def __init__(self, options: DataSet) -> None:
        self._options, self._located = options, pairs.located(options)
        self._suffixes = [matching.suffix_pattern(one, pairs.is_reference(at)) for at, one in self._located.items()]
        self._members: dict[str, list[ImageRef]] = defaultdict(list)
        self._candidates: dict[str, Candidates] = {}
        self._matches: dict[str, Matches] = {}
        self.remarks: list[tuple[str, str]] = []
        self.has_samples = False

    def __bool__(self) -> bool:
        return bool(self._located)

    def may_be(self, name: str) -> bool:
        return bool(self._located) and (is_image(name) or any(one.search(name) for one in self._suffixes))

    def add(self, name: str, ref: ImageRef) -> None:
        if self.may_be(name):
            self._members[name].append(ref)

    def sort(self) -> None:
        """Once all the members are seen."""
        self._candidates = matching.by_name(self._members.keys(), self._located)

    def claimed(self, known: Metadata) -> set[str]:
        return matching.claimed(self._candidates, known.named)

    def match(self, stems: Mapping[str, str], known: Metadata, strays: Collection[str]) -> None:
        """`stems` has each sample's key, by its name."""
        self._matches = {
            field: known.matches(field, self._members, strays) if field in known.named else one.match(stems, field)
            for field, one in self._candidates.items()
        }
        self.remarks, self.has_samples = matching.remarks_of(self._matches.values()), bool(stems)

    def of(self, name: str, nth: int, total: int) -> dict[str, ImageRef]:
        """For the nth of the `total` images with a name. A lone one takes the last of several, as a correction."""
        fields = {}
        for field, path in matching.files_of(name, self._matches, self._options).items():
            noun, members = pairs.noun_of(field), self._members[path]
            if total not in (1, len(members)):
                reason = f"its {noun} is ambiguous: the tar has {total} of {name}, and {len(members)} of {path}"
                raise Unusable(reason, heading=f"its {noun} is ambiguous")
            fields[field] = members[-1 if total == 1 else nth]
            if not fields[field].is_embedded:
                raise Unusable(f"its {noun} is a link to a file outside the tar")
        return fields
