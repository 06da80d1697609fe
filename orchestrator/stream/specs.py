"""A block group's specs as bytes for each rank.

A step lists the micro-batches of all ranks, so each is pickled once and compressed. Otherwise the scheduler's work and
its node's traffic would grow with the square of the ranks.
"""

import pickle
import zlib
from collections.abc import Sequence
from operator import attrgetter

from orchestrator.loading.micro_steps import Block, MicroStep, StageTimings

_SENT = ("position", "closes", "spec", "error", "turn", "joins_next")
_values = attrgetter(*_SENT)


def pack_specs(blocks: Sequence[Block]) -> list[bytes]:
    steps = {id(one.step): one.step for block in blocks for one in block}
    packed = {identity: zlib.compress(pickle.dumps(step), 1) for identity, step in steps.items()}
    return [pickle.dumps([(packed[id(one.step)], dict(one.spent), *_values(one)) for one in block]) for block in blocks]


def unpack_specs(specs: bytes) -> Block:
    rows = pickle.loads(specs)
    steps = {packed: pickle.loads(zlib.decompress(packed)) for packed in {row[0] for row in rows}}
    return [
        MicroStep(steps[step], spent=StageTimings(spent), **dict(zip(_SENT, values, strict=True)))
        for step, spent, *values in rows
    ]
