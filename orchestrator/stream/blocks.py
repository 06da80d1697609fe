"""A block as one Ray Data row. Arrays lie beside the pickle, so a rank reads them in place from shared memory."""

import pickle
from collections.abc import Sequence

import pyarrow as pa

from orchestrator.loading.micro_steps import MicroStep


def pack(address: tuple[int, int], block: Sequence[MicroStep]) -> pa.Table:
    """`address` is the round and the rank."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps((address, block), protocol=5, buffer_callback=buffers.append)
    return pa.table({"parcel": pa.array([[head, *(one.raw() for one in buffers)]], pa.list_(pa.large_binary()))})


def unpack(table: pa.Table) -> tuple[tuple[int, int], list[MicroStep]]:
    (row,) = table["parcel"]
    head, *buffers = (cell.as_buffer() for cell in row.values)
    address, block = pickle.loads(head, buffers=buffers)
    return address, block
