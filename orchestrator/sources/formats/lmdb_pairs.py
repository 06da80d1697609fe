"""The references and masks of a database: under keys such as `mask-01` or `a.mask.png`, or in a sample's own map."""

import re
import zlib
from collections.abc import Mapping, Sequence

from orchestrator.job import DataSet
from orchestrator.sources import pairs
from orchestrator.sources.base import ListingWarnings
from orchestrator.sources.formats import cells, columns, matching
from orchestrator.sources.formats.paths import is_image


class PairedKeys:
    def __init__(self, keys: Sequence[str], options: DataSet) -> None:
        self._options, located = options, pairs.located(options)
        longest_first = sorted(located.items(), key=lambda item: -len(item[1]))
        roles = [(where, *_patterns(where, pairs.is_reference(field))) for field, where in longest_first]
        names = {key: _as_file(key, roles) for key in keys} if located else {}
        self._keys = {name: key for key, name in names.items()}
        self._candidates = matching.by_name(self._keys.keys(), located)
        self.claimed = {
            key for key, name in names.items() if any(name in one.paths for one in self._candidates.values())
        }

    def of(self, stems: Mapping[str, str], warnings: ListingWarnings) -> dict[str, dict[str, object]]:
        """What the spec of each image's key holds. `stems` has the part of it that the sample's keys share."""
        matches = {field: one.match(stems, field) for field, one in self._candidates.items() if one}
        for remark, name in matching.remarks_of(matches.values()):
            warnings.add(remark, self._keys[name], serious=True)
        return {key: matching.spec_of(key, matches, self._keys, self._options) for key in stems if matches}


def _patterns(where: str, numbered: bool) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a role before the rest of a key, and for one after it."""
    role, number = re.escape(where), r"(?P<number>\d{1,9})?" if numbered else "(?P<number>)"
    joined = r"(?:_(?=\d+[-./:]))?" if numbered else ""  # ref_0-01, but in ref_0_1 the key may be 0_1
    first, last = rf"{role}{joined}{number}[-_./:](?P<key>.+)", rf"(?P<key>.+)[/:]{role}_?{number}"
    return re.compile(first, re.DOTALL | re.IGNORECASE), re.compile(last, re.DOTALL | re.IGNORECASE)


def _as_file(key: str, roles: Sequence[tuple[str, re.Pattern[str], re.Pattern[str]]]) -> str:
    """`01.mask` for `mask-01` or `01:mask`."""
    for where, first, last in () if is_image(key) else roles:
        if match := last.fullmatch(key) or first.fullmatch(key):
            return f"{match['key']}.{where}" + (f"_{match['number']}" if match["number"] else "")
    return key


def with_every_column(row: cells.Row, options: DataSet) -> cells.Row:
    """A map has no key for what its sample lacks."""
    present = columns.fields_in(columns.of_pairs(list(row), options))
    return row | {where: None for field, where in pairs.located(options).items() if field not in present}


def references_in(row: cells.Row, chosen: columns.Columns) -> dict[str, object]:
    """The cells by field. Raises `Unusable` where one is missing among several."""
    lists, found = {column: cells.items_of(row[column]) for column in chosen.paired.values()}, dict[str, object]()
    for field in filter(pairs.is_reference, columns.fields_in(chosen.paired)):
        found |= pairs.as_fields(field, columns.references_in(lists, chosen.paired, field))
    return found


def part_of(field: str, options: DataSet) -> str:
    """A field's name in `ImageRef.part`. Cached latents are found by that, so it must differ with the column."""
    where = pairs.located(options).get(field.partition("/")[0])
    return f"{field}@{zlib.crc32(where.encode(errors='replace')):x}" if where else field
