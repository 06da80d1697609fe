"""Arrow's columns as cells: which types hold images, and tensors as arrays. No library's own reading of a type runs."""

import base64
import json
import pickletools
import re
from collections.abc import Collection, Iterator
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.errors import JobError, Unusable
from orchestrator.sources.base import MAX_IMAGE_BYTES
from orchestrator.sources.formats import cells
from orchestrator.sources.formats.columns import plain
from orchestrator.sources.images import arrays

_EXTENSIONS = re.compile(rb"ray\.data\.arrow_[a-z_]+|arrow\.(fixed|variable)_shape_tensor|datasets\.features")
_PARQUET_SCHEMA = re.compile(rb"(ARROW:schema.{2,6}?)((?=/////)(?:[A-Za-z0-9+/]{4})+)", re.DOTALL)
_NAME, _DETAILS = b"ARROW:extension:name", b"ARROW:extension:metadata"
_AT_ONCE_BYTES = 1 << 26


class PlainSchema:
    """A file whose extension types pyarrow does not know, and so reads as the lists and bytes that they are stored as.

    Once Ray Data is imported, its types unpickle their cells, and fail on the files of some of its own releases.
    pyarrow cannot be told to pass over a registered type, so the names are put in capitals as it reads the schema.
    """

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.at_schema = file, True
        self.seek, self.tell = file.seek, file.tell

    def read(self, size: int = -1) -> bytes:
        data = self._file.read(size)
        if not self.at_schema:
            return data
        return _PARQUET_SCHEMA.sub(lambda found: found[1] + _renamed_in_base64(found[2]), _renamed(data))


def _renamed(schema: bytes) -> bytes:
    return _EXTENSIONS.sub(lambda name: name[0].upper(), schema)


def _renamed_in_base64(schema: bytes) -> bytes:
    return base64.b64encode(_renamed(base64.b64decode(schema)))


def embedded(schema: pa.Schema) -> list[str]:
    """The columns whose type can hold an image's bytes."""

    def holds_bytes(kind: pa.DataType) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind.get_field_index("bytes") >= 0 if pa.types.is_struct(kind) else _is_binary(kind)

    return [field.name for field in schema if holds_bytes(field.type)]


def is_inline(field: pa.Field, may_be_list: bool = False) -> bool | None:
    """As `cells` means it. None where only the cells can tell: text is links, or base64."""
    if may_be_list and is_list(field.type) and field.type.value_type in (pa.string(), pa.large_string()):
        return None
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if not pa.types.is_struct(kind):
        return (
            True
            if pa.types.is_nested(kind) or pa.types.is_fixed_size_binary(kind)
            else False
            if _is_binary(kind)
            else None
        )
    if kind.get_field_index("bytes") >= 0:
        return not (_is_binary(kind["bytes"].type) or pa.types.is_null(kind["bytes"].type))
    return None if any(one.name in cells.LINK_KEYS for one in kind) else True


def may_hold_images(field: pa.Field) -> bool:
    """Or say how their pixels are laid out."""
    return not pa.types.is_primitive(field.type) or plain(field.name) in ("width", "height")


def class_names(schema: pa.Schema, column: str | None) -> dict[int, str]:
    """Hugging Face stores a ClassLabel as a number, and its names beside the schema."""
    try:
        return dict(enumerate(json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]))
    except (KeyError, TypeError, ValueError):
        return {}


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def refuse_pickles(schema: pa.Schema, used: Collection[str | None], where: str) -> None:
    for field in schema:
        if field.name in used and b"PICKLED" in (field.metadata or {}).get(_NAME, b""):
            raise JobError(
                f"The column '{field.name}' of {where} holds pickled objects, and loading a pickle can run any code. "
                "Write it again, with images as their files' bytes or as NumPy arrays, and captions as text."
            )


def cells_of(column: pa.Array, field: pa.Field) -> Iterator[object]:
    """Numbers come as arrays, since a Python object for each would take a hundred times as long."""
    if column.nbytes <= _AT_ONCE_BYTES and not _has_numbers(column.type):
        yield from column.to_pylist()
        return
    for row in range(len(column)):
        try:
            yield _cell(column.slice(row, 1), field)
        except Unusable as error:
            yield error


def _cell(one: pa.Array, field: pa.Field) -> object:
    """Of an array of one cell."""
    if one.null_count:
        return None
    if not pa.types.is_dictionary(one.type) and one.nbytes > MAX_IMAGE_BYTES:
        raise Unusable(f"is over the limit of {MAX_IMAGE_BYTES >> 30} GB")
    if not _has_numbers(one.type):
        return one[0].as_py()
    details = _details(field)
    if pa.types.is_struct(one.type):
        cell = {child.name: _cell(values, child) for child, values in zip(one.type, one.flatten(), strict=True)}
        data, shape = cell.get("data"), cell.get("shape")
        if isinstance(data, np.ndarray) and isinstance(shape, np.ndarray):
            return arrays.shaped(data, shape.tolist(), details.get("permutation"))
        return cell
    if (values := _array(one)) is None:
        return list(cells_of(one.flatten(), one.type.value_field))
    return arrays.shaped(values, details["shape"], details.get("permutation")) if "shape" in details else values


def _array(one: pa.Array) -> np.ndarray | None:
    """Of nested lists of numbers. None for lists of other things, or of several tensors."""
    shape, values = [], one
    while is_list(values.type):
        if _details(values.type.value_field):
            return None
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if len(lengths) and lengths.min() != lengths.max():
            raise Unusable("holds lists of numbers that differ in length")
        shape.append(int(lengths[0]) if len(lengths) else 0)
        values = values.flatten()
    if not _is_number(values.type):
        return None
    if values.null_count:
        raise Unusable("holds an array with missing values")
    array: np.ndarray = values.to_numpy(zero_copy_only=False).reshape(shape)
    return array


def _details(field: pa.Field) -> dict[str, Any]:
    """A tensor type's shape and permutation. Other types have neither, and nested lists need none."""
    metadata = field.metadata or {}
    name, written = metadata.get(_NAME, b""), metadata.get(_DETAILS, b"")
    try:
        if name.startswith(b"ARROW."):
            return dict(json.loads(written or b"{}"))
        if not name.startswith(b"RAY.DATA.ARROW_TENSOR"):
            return {}
        if not written.startswith(b"\x80"):
            return {"shape": json.loads(written)}
        # Ray 2.49 to 2.54 pickled the shape. Its numbers are read from the opcodes, none of which is run.
        return {"shape": [number for code, number, _ in pickletools.genops(written) if code.name.startswith("BININT")]}
    except (TypeError, ValueError):
        raise Unusable("is of a tensor type whose shape is damaged") from None


def _has_numbers(kind: pa.DataType) -> bool:
    """Whether there is a list of numbers anywhere in it."""
    children = [kind.field(at).type for at in range(kind.num_fields)] if not pa.types.is_map(kind) else []
    return (is_list(kind) and _is_number(kind.value_type)) or any(map(_has_numbers, children))


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _is_binary(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))
