"""A block group's specs as bytes for each rank.

A step lists the micro-batches of all ranks, so each is pickled once and compressed. Otherwise the scheduler's work and
its node's traffic would grow with the square of the ranks.
"""

import pickle
import zlib
from collections.abc import Sequence

from orchestrator.loading.micro_steps import Block, MicroStep, StageTimings


def pack_specs(blocks: Sequence[Block]) -> list[bytes]:
    steps = {id(one.step): one.step for block in blocks for one in block}
    packed = {identity: zlib.compress(pickle.dumps(step), 1) for identity, step in steps.items()}
    return [
        pickle.dumps(
            [(packed[id(one.step)], one.position, one.closes, one.spec, one.error, dict(one.spent)) for one in block]
        )
        for block in blocks
    ]


def unpack_specs(specs: bytes) -> Block:
    rows = pickle.loads(specs)
    steps = {packed: pickle.loads(zlib.decompress(packed)) for packed in {row[0] for row in rows}}
    return [
        MicroStep(steps[step], position, closes, spec, error=error, spent=StageTimings(spent))
        for step, position, closes, spec, error, spent in rows
    ]
