"""A filter's verdicts on many rows at once, by pyarrow's kernels. Nulls follow SQL's logic, and NaN is a null."""

import datetime
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import JobError
from orchestrator.sources.filtering.syntax import NUMBER, TEXT, TRUTH, Filter, Node, Path
from orchestrator.sources.formats import arrow_types, columns, values

KERNELS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_ARITHMETIC = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide"}
_SEARCHES = {"startswith": "starts_with", "endswith": "ends_with", "like": "match_like", "ilike": "match_like"}
_TYPES = {NUMBER: pa.float64(), TEXT: pa.large_string(), TRUTH: pa.bool_()}
_REMEDIES = {
    NUMBER: "Put text in quotes, or write float({}), which makes a null of what is no number",
    TEXT: "Write numbers, true and false without quotes",
    TRUTH: "Compare {} with a value",
}


def verdicts(condition: Filter, rows: "Rows") -> np.ndarray:
    """For each row, whether it is kept."""
    try:
        kept: np.ndarray = _Evaluation(rows)(condition.root, TRUTH).fill_null(False).to_numpy(zero_copy_only=False)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise JobError(
            f"data.filter does not fit the columns of {rows.where} ({error}). Compare each with values of its type."
        ) from None
    return kept


def unknown_column(path: Path, where: object, names: Sequence[str]) -> JobError:
    shown = columns.listed(names[:50]) + (", ..." if len(names) > 50 else "")
    remedy = "Name one of them, in `backticks` if it is odd, and put text in quotes"
    if path in (("width",), ("height",)):
        remedy = "For the size of the image itself, use a filter in data.stages"
    return JobError(f"data.filter names '{'.'.join(path)}', but {where} has the columns {shown}. {remedy}.")


class Rows(ABC):
    """The columns of some rows."""

    where: str
    count: int

    @abstractmethod
    def column(self, path: Path, kind: str | None) -> pa.Array: ...

    @abstractmethod
    def is_null(self, path: Path) -> pa.Array: ...

    @abstractmethod
    def numbers(self, path: Path) -> pa.Array:
        """With a null for what is no number."""

    @abstractmethod
    def lengths(self, path: Path) -> pa.Array: ...

    @abstractmethod
    def contains(self, path: Path, item: Node) -> pa.Array: ...

    def dates(self, path: Path) -> pa.Array:
        """For a comparison with one."""
        return self.column(path, TEXT)

    def kind_for(self, operation: str) -> str | None:
        """What two columns are compared as."""
        return None


def resolve(schema: pa.Schema, path: Path, where: str) -> tuple[Path, pa.DataType]:
    """The path as the schema spells it, and its type."""
    fields, found = list(schema), list[str]()
    for wanted in path if columns.named(schema.names, path[0]) else [".".join(path)]:
        names = [one.name for one in fields]
        if (name := columns.named(names, wanted)) is None:
            raise unknown_column(path, where, [".".join([*found, one]) for one in names] or schema.names)
        kind = fields[names.index(name)].type
        fields, found = list(kind) if pa.types.is_struct(kind) else [], [*found, name]
    return tuple(found), kind


class TypedRows(Rows):
    """Of Parquet or Arrow. The batch may have only the filter's part of the file's schema."""

    def __init__(self, batch: pa.RecordBatch, schema: pa.Schema, where: str) -> None:
        self._batch, self._schema, self.where, self.count = batch, schema, where, len(batch)

    def _stored(self, path: Path) -> pa.Array:
        first, *inner = resolve(self._schema, path, self.where)[0]
        array = self._batch.column(self._batch.schema.names.index(first))
        return simplified(functools.reduce(lambda outer, name: pc.struct_field(outer, [name]), inner, array))

    def _mismatch(self, path: Path, needed: str, remedy: str) -> JobError:
        name, kind = ".".join(path), resolve(self._schema, path, self.where)[1]
        cause = f"data.filter takes '{name}' as {needed}, but in {self.where} its type is {kind}"
        return JobError(f"{cause}. {remedy.format(name)}.")

    def column(self, path: Path, kind: str | None) -> pa.Array:
        array = self._stored(path)
        if pa.types.is_null(array.type):
            return array.cast(_TYPES[kind or NUMBER])
        name = resolve(self._schema, path, self.where)[0][0]
        if (
            kind == TEXT
            and pa.types.is_integer(array.type)
            and (classes := arrow_types.class_names(self._schema, name))
        ):
            return pa.array(map(classes.get, array.to_pylist()), _TYPES[TEXT])
        if kind and kind != kind_of(array.type):
            is_list = arrow_types.is_list(array.type)
            raise self._mismatch(path, kind, "Search a list with: 'cat' in {}" if is_list else _REMEDIES[kind])
        return array

    def is_null(self, path: Path) -> pa.Array:
        return self._stored(path).is_null()

    def numbers(self, path: Path) -> pa.Array:
        array = self._stored(path)
        if kind_of(array.type) == TEXT:
            return pa.array([values.number_in(cell) for cell in array.to_pylist()], pa.float64())
        return array.cast(pa.float64(), safe=False)

    def lengths(self, path: Path) -> pa.Array:
        if arrow_types.is_list((array := self._stored(path)).type):
            return pc.list_value_length(array)
        return pc.utf8_length(self.column(path, TEXT))

    def contains(self, path: Path, item: Node) -> pa.Array:
        if not arrow_types.is_list((array := self._stored(path)).type):
            if item.kind != TEXT:
                raise self._mismatch(path, "a list", "Put text in quotes")
            return pc.match_substring(self.column(path, TEXT), item.value)
        items, found = simplified(array.flatten()), np.zeros(len(array), bool)
        if not pa.types.is_null(items.type):
            if kind_of(items.type) != item.kind:
                raise self._mismatch(path, f"a list with {item.kind}", "Look for a value of its items' type")
            owners = np.repeat(np.arange(len(array)), pc.list_value_length(array).fill_null(0).to_numpy())
            found[owners[compare("==", items, item.value).fill_null(False).to_numpy(zero_copy_only=False)]] = True
        return pa.array(found, mask=array.is_null().to_numpy(zero_copy_only=False))


class LooseRows(Rows):
    """Of CSV or JSON, where each cell is read as what the filter compares it with, and a missing one is a null."""

    def __init__(self, rows: Sequence[Mapping[str, object]], where: str, condition: Filter) -> None:
        self._texts = set(_taken_as_text(condition.root))
        self._rows, self.where, self.count = rows, where, len(rows)
        self._names = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
        self.present: set[Path] = set()
        """The columns that some row has."""
        self.faults: dict[int, tuple[str, str]] = {}
        """By row, a cell that cannot be read so, and the remedy."""

    def _cells(self, path: Path) -> list[Any]:
        cells: Sequence[Any] = self._rows
        for wanted in path if columns.named(self._names, path[0]) else [".".join(path)]:
            cells = [cell if isinstance(cell, Mapping) else {} for cell in cells]
            keys = dict.fromkeys(itertools.chain.from_iterable(cells))
            if not (names := [one for one in keys if columns.named([str(one)], wanted)]):
                return [None] * self.count
            names.sort(key=lambda name: name != wanted)
            cells = [next((cell[name] for name in names if name in cell), None) for cell in cells]
        self.present.add(path)
        return [None if values.is_blank(cell) else cell for cell in cells]

    def _read(self, path: Path, needed: str, remedy: str, read: Callable[[Any], object]) -> list[Any]:
        found, name = [], ".".join(path)
        for at, cell in enumerate(self._cells(path)):
            found.append(None if cell is None else read(cell))
            if found[-1] is None and cell is not None and not values.is_missing(cell):
                fault = f"data.filter takes '{name}' as {needed}, but it is {values.shown(cell)}"
                self.faults.setdefault(at, (fault, remedy.format(name)))
        return found

    def column(self, path: Path, kind: str | None) -> pa.Array:
        if kind is None:
            return pa.array(self._read(path, "one value", "Search a list with: 'cat' in {}", _comparable), _TYPES[TEXT])
        found = self._read(path, kind, _REMEDIES[kind], _READERS[kind])
        if kind != NUMBER:
            return pa.array(found, _TYPES[kind])
        for exact in (pa.int64(), pa.uint64()) if not any(isinstance(one, float) for one in found) else ():
            with suppress(OverflowError, pa.ArrowInvalid):
                return pa.array(found, exact)
        return pa.array([None if one is None else float(one) for one in found], pa.float64())

    def is_null(self, path: Path) -> pa.Array:
        words = path not in self._texts
        return pa.array([cell is None or (words and values.is_missing(cell)) for cell in self._cells(path)], pa.bool_())

    def dates(self, path: Path) -> pa.Array:
        return pa.array(self._read(path, "a date", "Write its dates as 2024-12-31 23:59", _date_in), pa.timestamp("us"))

    def numbers(self, path: Path) -> pa.Array:
        found = (cell if isinstance(cell, bool) else values.number_in(cell) for cell in self._cells(path))
        return pa.array([None if one is None else float(one) for one in found], pa.float64())

    def lengths(self, path: Path) -> pa.Array:
        def length(cell: object) -> int | None:
            return len(cell) if isinstance(cell, list | str) else None

        return pa.array(self._read(path, "text or a list", "Compare {} itself", length), pa.int64())

    def contains(self, path: Path, item: Node) -> pa.Array:
        def has(cell: object) -> bool | None:
            if isinstance(cell, list):
                return item.value in map(_READERS[str(item.kind)], cell)
            return item.value in cell if isinstance(cell, str) and item.kind == TEXT else None

        return pa.array(self._read(path, "text or a list", "Compare {} with ==", has), pa.bool_())

    def kind_for(self, operation: str) -> str | None:
        return None if operation in ("==", "!=") else NUMBER


def _taken_as_text(node: Node) -> Iterator[Path]:
    """The columns in which `NA` is a word, such as a country's code."""
    if node.operation in ("len", "lower") or any(one.kind == TEXT and not _is_date(one) for one in node.operands):
        yield from (one.value for one in node.operands if one.operation == "column")
    for one in node.operands:
        yield from _taken_as_text(one)


def _is_date(node: Node) -> bool:
    return node.is_constant and _date_in(node.value) is not None


def _date_in(cell: object) -> datetime.datetime | None:
    """With dashes, since 20240101 may be any code."""
    with suppress(JobError):
        return _moment(cell.strip()) if isinstance(cell, str) and cell.strip()[4:8:3] == "--" else None
    return None


def _comparable(cell: object) -> str | None:
    """The same for 1 and 1.0."""
    if (number := values.number_in(cell)) is None:
        return str(cell).lower() if isinstance(cell, bool) else values.text_in(cell)
    return str(int(number) if number % 1 == 0 else number)


_READERS: dict[str, Callable[[Any], object]] = {NUMBER: values.number_in, TEXT: values.text_in, TRUTH: values.truth_in}


def kind_of(kind: pa.DataType) -> str | None:
    """Of a `simplified` array. Dates are compared with text."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return NUMBER
    return TEXT if kind == _TYPES[TEXT] or pa.types.is_timestamp(kind) else TRUTH if kind == _TYPES[TRUTH] else None


def simplified(array: pa.Array) -> pa.Array:
    """In a type that the kernels take."""
    kind = array.type
    if pa.types.is_dictionary(kind):
        return simplified(array.dictionary_decode())
    if pa.types.is_string(kind) or pa.types.is_string_view(kind):
        return array.cast(_TYPES[TEXT])
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return array.cast(pa.timestamp("us"), safe=False)
    if pa.types.is_decimal(kind):
        return array.cast(pa.string()).cast(pa.float64())  # the direct cast is not always to the nearest float
    if pa.types.is_floating(kind):
        array = array.cast(pa.float32()) if pa.types.is_float16(kind) else array
        return pc.if_else(pc.is_nan(array), None, array)
    return array


def compare(operation: str, left: pa.Array, right: Any) -> pa.Array:
    """`right` is an array or a constant. A constant is rounded as the column is, so a float32 of 5.1 equals 5.1."""
    if isinstance(right, str) and pa.types.is_timestamp(left.type):
        right = _moment(right)
    elif kind_of(left.type) == NUMBER:
        with suppress(pa.ArrowInvalid, OverflowError):  # integers are compared exactly, where one type holds both
            if isinstance(right, int) or (isinstance(right, float) and pa.types.is_floating(left.type)):
                return pc.call_function(KERNELS[operation], [left, pa.scalar(right, left.type)])
            if isinstance(right, pa.Array):
                return pc.call_function(KERNELS[operation], [left, right])
        left, right = _floats(left), _floats(right) if isinstance(right, pa.Array) else float(right)
    return pc.call_function(KERNELS[operation], [left, right])


def _moment(written: str) -> datetime.datetime:
    try:
        moment = datetime.datetime.fromisoformat(written)
    except ValueError:
        raise JobError(f"data.filter compares a date with '{written}'. Write it as '2024-12-31 23:59'.") from None
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if moment.tzinfo else moment


def _floats(array: pa.Array) -> pa.Array:
    return array.cast(pa.float64(), safe=False)


class _Evaluation:
    """A list's items all share the node that they are compared with, so each node is computed once."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._known = rows, dict[tuple[Node, str | None], pa.Array]()

    def __call__(self, node: Node, kind: str | None) -> pa.Array:
        if (node, kind) not in self._known:
            self._known[node, kind] = self._compute(node, kind)
        return self._known[node, kind]

    def _compute(self, node: Node, kind: str | None) -> pa.Array:
        rows, operation = self._rows, node.operation
        if operation == "column":
            return rows.column(node.value, kind)
        if node.is_constant:
            return pa.repeat(float(node.value) if node.kind == NUMBER else node.value, rows.count)
        first, last = node.operands[0], node.operands[-1]
        if operation in KERNELS:
            if first.operation == "column" and _is_date(last):
                return compare(operation, rows.dates(first.value), last.value)
            kind = first.kind or last.kind or rows.kind_for(operation)
            return compare(operation, self(first, kind), last.value if last.is_constant else self(last, kind))
        if first.operation == "column" and operation in ("null", "float", "len", "contains"):
            asked = {"null": rows.is_null, "float": rows.numbers, "len": rows.lengths}.get(operation)
            return asked(first.value) if asked else rows.contains(first.value, last)
        if node.kind == NUMBER and operation != "len":
            return self._number(operation, [self(one, NUMBER) for one in node.operands], last)
        match operation:
            case "and" | "or":
                join = pc.and_kleene if operation == "and" else pc.or_kleene
                return functools.reduce(join, (self(one, TRUTH) for one in node.operands))
            case "not":
                return pc.invert(self(first, TRUTH))
            case "null":
                return self(first, first.kind).is_null()
            case "len":
                return pc.utf8_length(self(first, TEXT))
            case "lower":
                return pc.utf8_lower(self(first, TEXT))
        search = getattr(pc, _SEARCHES.get(operation, "match_substring"))
        return search(self(first, TEXT), str(last.value), ignore_case=operation == "ilike")

    def _number(self, operation: str, operands: Sequence[pa.Array], last: Node) -> pa.Array:
        if operation == "%":  # of a hash, so in integers where there are any
            own = operands[0] if operands[0].type == pa.uint64() else _widened(operands[0])
            with np.errstate(invalid="ignore"):
                rest = own.fill_null(0).to_numpy() % last.value
            return simplified(pa.array(rest, mask=own.is_null().to_numpy(zero_copy_only=False)))
        if operation in ("abs", "float"):
            return pc.abs(_widened(operands[0])) if operation == "abs" else _floats(operands[0])
        left, right = map(_floats, operands)
        if operation in ("min", "max"):
            return (pc.min_element_wise if operation == "min" else pc.max_element_wise)(left, right, skip_nulls=False)
        if operation == "/":
            right = pc.if_else(pc.equal(right, 0), None, right)
        return simplified(pc.call_function(_ARITHMETIC[operation], [left, right]))


def _widened(array: pa.Array) -> pa.Array:
    return array.cast(pa.int64()) if pa.types.is_integer(array.type) and array.type.bit_width < 64 else array
