"""Which rows of a Parquet file a filter keeps: by its groups' statistics, and then by the filter's columns alone."""

import functools
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.sources.filtering import evaluation
from orchestrator.sources.filtering.syntax import TRUTH, Filter, Node, Path
from orchestrator.sources.formats import arrow_types

_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_READ_BYTES = 8 << 20


class RowGroups:
    def __init__(self, condition: Filter, metadata: pq.FileMetaData, where: str) -> None:
        """A column that is missing, or of the wrong type, is an error even if no group will be read."""
        self._condition, self._metadata, self._where = condition, metadata, where
        self._schema = schema = metadata.schema.to_arrow_schema()
        self._columns = {path: evaluation.resolve(schema, path, where) for path in condition.columns}
        self._verdicts(arrow_types.no_rows(schema))
        self._leaves = [metadata.schema.column(at).path for at in range(metadata.num_columns)]
        self._groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        self._bounds = functools.cache(self._read_bounds)

    def candidates(self) -> list[int]:
        """The groups that the statistics do not rule out."""
        return [
            at for at, may in enumerate(self._may_be(self._condition.root, True)) if may and self._groups[at].num_rows
        ]

    def kept(self, file: BinaryIO, number: int) -> np.ndarray:
        """The numbers, in that group, of the rows that are kept."""
        names, group = [".".join(path) for path, _ in self._columns.values()], self._groups[number]
        starts = tuple(f"{name}." for name in names)
        leaves = [at for at, leaf in enumerate(self._leaves) if f"{leaf}.".startswith(starts)]
        size = sum(group.column(at).total_uncompressed_size for at in leaves)
        batch_size = max(1, min(1 << 16, _READ_BYTES * group.num_rows // max(1, size)))
        reader = pq.ParquetFile(file, metadata=self._metadata, buffer_size=_READ_BYTES, pre_buffer=False)
        batches = reader.iter_batches(batch_size, [number], names, use_threads=False)
        return np.flatnonzero(np.concatenate([np.zeros(0, bool), *map(self._verdicts, batches)]))

    def _verdicts(self, batch: pa.RecordBatch) -> np.ndarray:
        return evaluation.verdicts(self._condition, evaluation.TypedRows(batch, self._schema, self._where))

    def _may_be(self, node: Node, outcome: bool) -> np.ndarray:
        """For each group, whether the node may have that outcome in some row."""
        operation, operands = node.operation, node.operands
        if operation == "not":
            return self._may_be(operands[0], not outcome)
        if operation in ("and", "or"):
            join = np.logical_and if (operation == "and") == outcome else np.logical_or
            return functools.reduce(join, (self._may_be(one, outcome) for one in operands))
        if operation == "column":
            return self._may_compare(node.value, "==", Node("constant", TRUTH, value=outcome))
        if operation in _OPPOSITES and operands[0].operation == "column" and operands[1].is_constant:
            return self._may_compare(operands[0].value, operation if outcome else _OPPOSITES[operation], operands[1])
        return np.ones(len(self._groups), bool)

    def _may_compare(self, path: Path, operation: str, constant: Node) -> np.ndarray:
        least, most = self._bounds(path)
        if evaluation.kind_of(least.type) != constant.kind:
            return np.ones(len(self._groups), bool)

        def holds(bound: pa.Array, operation: str) -> np.ndarray:
            found = evaluation.compare(operation, bound, constant.value).fill_null(True)
            return np.asarray(found.to_numpy(zero_copy_only=False))

        if operation == "==":
            return np.asarray(holds(least, "<=") & holds(most, ">="))
        if operation == "!=":
            return np.asarray(holds(least, "!=") | holds(most, "!="))
        return holds(least if operation.startswith("<") else most, operation)

    def _read_bounds(self, path: Path) -> Sequence[pa.Array]:
        """Each group's least and greatest value, or null where that is not known."""
        names, kind = self._columns[path]
        kind, leaf = kind.value_type if pa.types.is_dictionary(kind) else kind, ".".join(names)
        is_plain = kind in (pa.string(), pa.large_string(), pa.bool_(), pa.float32(), pa.float64(), pa.date32())
        if (is_plain or pa.types.is_integer(kind) or pa.types.is_timestamp(kind)) and self._leaves.count(leaf) == 1:
            found = [group.column(self._leaves.index(leaf)).statistics for group in self._groups]
            found = [one if one is not None and one.has_min_max else None for one in found]
            try:
                bounds = [[None if one is None else getattr(one, end) for one in found] for end in ("min", "max")]
                return [evaluation.simplified(pa.array(one, kind)) for one in bounds]
            except (ValueError, TypeError, OverflowError):  # text that was cut inside a character, for one
                pass
        return [pa.nulls(len(self._groups))] * 2
