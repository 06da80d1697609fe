"""A part or a chunk as a table of one row. Arrays lie beside the pickle, and are read in place from shared memory."""

import pickle
from typing import Any

import numpy as np
import pyarrow as pa


def table_of(*cells: bytes | memoryview) -> pa.Table:
    """The pickled key and micro-steps, then the arrays. `pa.array` would never let go of a memoryview."""
    offsets, data = np.cumsum([0, *map(len, cells)], dtype=np.int64), b"".join(cells)
    values = pa.Array.from_buffers(pa.large_binary(), len(cells), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    return pa.table({"block": pa.ListArray.from_arrays([0, len(cells)], values)})


def pack(key: object, block: object) -> pa.Table:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps((key, block), protocol=5, buffer_callback=buffers.append)
    return table_of(head, *(one.raw() for one in buffers))


def unpack(table: pa.Table) -> tuple[Any, Any]:
    (row,) = table["block"]
    head, *buffers = (cell.as_buffer() for cell in row.values)
    key, block = pickle.loads(head, buffers=buffers)
    return key, block
