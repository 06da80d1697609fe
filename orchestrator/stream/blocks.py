"""A part as a table of one row. Arrays lie beside the pickle, so a rank reads them in place from shared memory."""

import pickle

import pyarrow as pa

from orchestrator.loading.micro_steps import Block
from orchestrator.stream.parts import PartKey


def table_of(head: bytes, *buffers: memoryview) -> pa.Table:
    """`head` is the pickled key and micro-steps."""
    return pa.table({"block": pa.array([[head, *buffers]], pa.list_(pa.large_binary()))})


def pack(key: PartKey, block: Block) -> pa.Table:
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps((key, block), protocol=5, buffer_callback=buffers.append)
    return table_of(head, *(one.raw() for one in buffers))


def unpack(table: pa.Table) -> tuple[PartKey, Block]:
    (row,) = table["block"]
    head, *buffers = (cell.as_buffer() for cell in row.values)
    key, block = pickle.loads(head, buffers=buffers)
    return key, block
