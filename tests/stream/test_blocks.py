import weakref

import numpy as np

from orchestrator.stream.blocks import pack, unpack


def test_a_packed_array_arrives_whole_and_is_not_kept_alive():
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3).copy()
    table, original = pack((0, 0), [pixels, np.zeros(0), np.ones(3)]), weakref.ref(pixels)
    _, (arrived, empty, ones) = unpack(table)
    assert (arrived == pixels).all() and not arrived.flags.owndata
    assert (empty.tolist(), ones.tolist()) == ([], [1, 1, 1])
    del pixels
    assert original() is None
