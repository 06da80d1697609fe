"""What a model stage's output depends on. Keys name the stages before it, and not their outputs, so need no store."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.cache import keys
from orchestrator.job import Data
from orchestrator.sources.base import FILTERED, REFUSED_BEFORE, Sample, Source
from orchestrator.sources.images import decoding
from orchestrator.sources.stage_calls import PICTURES, Call
from orchestrator.sources.user_stages import Stages
from orchestrator.sources.videos import decoding as videos

_USUAL_SIDE = 1024


class Inputs(NamedTuple):
    """Of one stage."""

    folder: str
    """Of its outputs. Its name stands for the stage's code and settings."""
    kind: str
    takes: Sequence[str]
    columns: Sequence[str]


class OutputKeys:
    def __init__(self, stages: Stages, data: Data) -> None:
        self.calls, self._anew, side = stages.models, stages.run_anew, max(data.resolutions)
        self.max_sides = [
            call.stage.max_side or max(_USUAL_SIDE, 2 * side * (call.kind in PICTURES)) for call in self.calls
        ]
        """Of the image that each stage is given. A picture that it makes must still cover an oblong bucket."""
        self.folders = list(map(_folder, self.calls, self.max_sides))
        self.inputs = [
            Inputs(folder, call.kind, list(call.takes), list(call.parameters.columns))
            for call, folder in zip(self.calls, self.folders, strict=True)
        ]

    def of(self, source: Source, sample: Sample, stage_seed: int) -> list[bytes]:
        """One for each stage."""
        image = (*keys.identity(source, sample.fields["image"]), *([stage_seed] if self._anew else []))
        return _keys(self.inputs, image, sample, [variant_of(call, stage_seed) for call in self.calls])


def variant_of(call: Call, stage_seed: int) -> int:
    return call.variant(stage_seed) if call.stage.variants else 0


def _keys(stages: Sequence[Inputs], image: object, sample: Sample, variants: Sequence[int]) -> list[bytes]:
    offered: dict[str, object] = {"caption": sample.written or "", "image": None, "id": sample.id}
    found = []
    if sample.fields["image"].is_video:  # a GIF that is read as a still gives another frame
        image = (image, "middle frame", videos.RENDERING)
    for stage, variant in zip(stages, variants, strict=True):
        taken = [offered[name] for name in stage.takes if name in offered]
        columns = [(sample.columns or {}).get(name) for name in stage.columns]
        found.append(keys.digest(stage.folder, image, taken, columns, variant))
        if stage.kind in offered:
            offered[stage.kind] = found[-1]
    return found


def _folder(call: Call, max_side: int) -> str:
    stage, name = call.stage, os.path.basename(call.name)
    pixels = (decoding.RENDERING, max_side) if call.on_pixels else None
    returns = stage.min_score is not None, stage.max_similarity is not None  # the thresholds themselves may change
    mark = keys.digest(call.kind, name, stage.version, sorted(stage.args.items()), pixels, returns).hex()[:16]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '', name.rpartition(':')[2])[-40:]}-{mark}"


@dataclass(frozen=True)
class Refusals:
    """Those that a run began with. With all that their keys were made of, they outlast a mended stage or a move."""

    stages: Sequence[Inputs]
    thresholds: Sequence[Sequence[float | None]]
    listing: str
    roots: Sequence[str]
    keys: frozenset[bytes] = frozenset()

    def marked(self, source: Source, dataset: int, samples: Sequence[Sample]) -> list[Sample]:
        """As an early filter marks its own."""
        if not self.keys or dataset >= len(self.roots):
            return list(samples)
        root, variants = str(source.root).partition("?")[0], [0] * len(self.stages)

        def is_refused(sample: Sample) -> bool:
            location, *rest = keys.identity(source, sample.fields["image"])
            image = (str(location).replace(root, self.roots[dataset], 1), *rest)
            return not self.keys.isdisjoint(_keys(self.stages, image, sample, variants))

        return [
            one._replace(skipped=FILTERED, heading=REFUSED_BEFORE) if not one.skipped and is_refused(one) else one
            for one in samples
        ]
