"""A block as a table of one row. Arrays lie beside the pickle, so a rank reads them in place from shared memory."""

import pickle

import pyarrow as pa

from orchestrator.loading.micro_steps import Block


def pack(address: tuple[int, int], block: Block) -> pa.Table:
    """`address` is the block group and the rank."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps((address, block), protocol=5, buffer_callback=buffers.append)
    return pa.table({"block": pa.array([[head, *(one.raw() for one in buffers)]], pa.list_(pa.large_binary()))})


def unpack(table: pa.Table) -> tuple[tuple[int, int], Block]:
    (row,) = table["block"]
    head, *buffers = (cell.as_buffer() for cell in row.values)
    address, block = pickle.loads(head, buffers=buffers)
    return address, block
