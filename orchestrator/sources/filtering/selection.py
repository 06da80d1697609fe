"""A data set's filter as the formats use it. pyarrow is imported only once there are rows to judge."""

import base64
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from orchestrator.errors import JobError
from orchestrator.sources.base import Kept, Shard, Source
from orchestrator.sources.filtering import syntax
from orchestrator.sources.formats import columns
from orchestrator.sources.stage_calls import no_column

Cells = Mapping[str, object]

_PROBED_BYTES = 32 << 20
_MOST_PROBED_BYTES = 256 << 20
_LEAST_SHARD_BYTES = 8 << 20
_ROWS_AT_ONCE = 1 << 14


def filter_of(source: Source) -> syntax.Filter | None:
    return syntax.parse(source.options.filter) if source.options.filter else None


def no_columns(where: object) -> JobError:
    return JobError(
        f"data.filter needs columns, and the samples of {where} have none. Give them a metadata.csv or a JSON file "
        "each, or use a filter in data.stages. Of several data sets, give the filter only to those with columns."
    )


class Selection:
    """Judges rows of CSV or JSON, and counts them. It is false for a job that uses no column."""

    def __init__(self, source: Source) -> None:
        self.filter, self._where = filter_of(source), str(source.root)
        paths = self.filter.columns if self.filter else ()
        self._paths = [*paths, *((name,) for name in source.stage_columns)]
        self._wanted = {columns.plain(name) for path in self._paths for name in (path[0], ".".join(path))}
        self._is_wanted: dict[str, bool] = {}
        self._present: set[syntax.Path] = set()
        self.kept = self.rows = 0

    def __bool__(self) -> bool:
        return bool(self._wanted)

    @property
    def names(self) -> list[str]:
        """Of all the columns that `narrowed` has seen."""
        return sorted(self._is_wanted)

    @property
    def has_seen_all(self) -> bool:
        return all(_is_among(self.names, path) for path in self._paths)

    def narrowed(self, cells: Cells) -> dict[str, object]:
        """Only the cells that the filter or a stage takes."""
        if not cells.keys() <= self._is_wanted.keys():
            self._is_wanted |= {name: columns.plain(name) in self._wanted for name in cells}
        return {name: cell for name, cell in cells.items() if self._is_wanted[name]}

    def judge(self, rows: Sequence[Cells]) -> tuple[list[bool], dict[int, tuple[str, str]]]:
        """Whether each row is kept, and `LooseRows.faults`."""
        if self.filter is None:
            return [True] * len(rows), {}
        from orchestrator.sources.filtering import evaluation

        verdicts, faults = list[bool](), dict[int, tuple[str, str]]()
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = evaluation.LooseRows(rows[start : start + _ROWS_AT_ONCE], self._where, self.filter)
            verdicts += evaluation.verdicts(self.filter, some).tolist()
            faults |= {start + at: fault for at, fault in some.faults.items()}
            self._present |= some.present
        self.kept, self.rows = self.kept + sum(verdicts), self.rows + len(rows)
        return verdicts, faults

    def choose(self, rows: Sequence[Cells], name_of: Callable[[int], str]) -> list[bool]:
        """For a listing, which refuses a cell of the wrong type."""
        verdicts, faults = self.judge(rows)
        if faults:
            fault, remedy = faults[min(faults)]
            raise JobError(f"{fault} for {name_of(min(faults))}. {remedy}.")
        return verdicts

    def require(self, names: Sequence[str], where: str) -> None:
        """Of a table whose header names all its columns."""
        for path in self.filter.columns if self.filter else ():
            if not _is_among(names, path):
                raise _unknown(path, where, names)

    def outcome(self) -> Kept | None:
        """Once the listing has judged its rows. A column that none of them has is an error."""
        if self.filter is None:
            return None
        for path in self.filter.columns if self.rows else ():
            if path not in self._present:
                raise _unknown(path, self._where, self.names) if self.names else no_columns(self._where)
        return Kept(self.kept, self.rows)


def _is_among(names: Sequence[str], path: syntax.Path) -> bool:
    return bool(columns.named(names, path[0]) or columns.named(names, ".".join(path)))


def require_for_stages(source: Source, names: Sequence[str], where: object, images: Collection[str] = ()) -> None:
    """`images` are the columns whose cells hold images, which would fill the index."""
    for stage in source.stages:
        for name in stage.columns:
            if (found := columns.named(names, name)) is None:
                raise no_column(stage, name, where, names)
            if found in images:
                cause = f"The stage {stage.function} takes the column {found}, which holds the images of {where}"
                raise JobError(f"{cause}. Call that parameter image.")


def _unknown(path: syntax.Path, where: str, names: Sequence[str]) -> JobError:
    from orchestrator.sources.filtering.evaluation import unknown_column

    return unknown_column(path, where, names)


def pack_rows(offsets: np.ndarray) -> str:
    """Rising numbers as a spec holds them, at a bit for each row."""
    bits = np.zeros(offsets[-1] + 1, bool)
    bits[offsets] = True
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def unpack_rows(packed: str) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(base64.b64decode(packed), np.uint8)))


def shard_bytes(kept: int, read: int) -> int:
    """Only the kept images take room. But each shard is an open file, so a window must not have thousands."""
    return max(kept, min(read, _LEAST_SHARD_BYTES))


class Probe(NamedTuple):
    """What the start of a file holds."""

    kept: int
    rows: int
    bytes: int
    """That were read. With fewer than the file has, there are more rows."""


def probed(shards: Sequence[Shard], probe: Callable[[Shard, int], Probe]) -> tuple[list[Shard], Kept]:
    """For files that show their columns only when read whole. The first speak for the rest, whose index decides."""
    probes: list[Probe] = []
    total = Probe(0, 0, 0)
    for shard in shards:
        if total.bytes >= (_PROBED_BYTES if total.kept else _MOST_PROBED_BYTES):
            break
        probes.append(probe(shard, _PROBED_BYTES))
        total = Probe(*map(sum, zip(total, probes[-1], strict=True)))
    per_byte, found, is_whole = max(1, total.kept) / max(1, total.bytes), [], True
    for shard, seen in itertools.zip_longest(shards, probes):
        if seen is None or seen.bytes < shard.bytes:
            found.append(replace(shard, samples=max(1, round(shard.bytes * per_byte))))
            is_whole = False
        else:
            found.append(replace(shard, samples=seen.kept))
    return [shard for shard in found if shard.samples], Kept(total.kept, total.rows, is_whole)
