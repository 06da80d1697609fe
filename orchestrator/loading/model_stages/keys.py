"""What a model stage's output depends on. Keys name the stages before it, and not their outputs, so need no store."""

import os
import re
from collections.abc import Sequence

from orchestrator.cache import keys
from orchestrator.loading.config import StreamConfig
from orchestrator.sources.base import FILTERED, Sample, Source
from orchestrator.sources.images import decoding
from orchestrator.sources.stage_calls import PICTURES, Call

_USUAL_SIDE = 1024


class OutputKeys:
    def __init__(self, config: StreamConfig) -> None:
        self.calls, side = config.stages.models, max(config.data.resolutions)
        self.max_sides = [
            call.stage.max_side or max(_USUAL_SIDE, 2 * side * (call.kind in PICTURES)) for call in self.calls
        ]
        """Of the image that each stage is given. A picture that it makes must still cover an oblong bucket."""
        self._anew = config.stages.run_anew
        self.folders = list(map(_folder, self.calls, self.max_sides))

    def of(self, source: Source, sample: Sample, stage_seed: int) -> list[bytes]:
        """One for each stage."""
        image = (*keys.identity(source, sample.fields["image"]), *([stage_seed] if self._anew else []))
        inputs: dict[str, object] = {"caption": sample.written or "", "image": None, "id": sample.id}
        found = []
        for call, folder in zip(self.calls, self.folders, strict=True):
            taken = [inputs[name] for name in call.takes if name in inputs]
            columns = [(sample.columns or {}).get(name) for name in call.parameters.columns]
            found.append(keys.digest(folder, image, taken, columns, variant_of(call, stage_seed)))
            if call.kind in inputs:
                inputs[call.kind] = found[-1]
        return found


def variant_of(call: Call, stage_seed: int) -> int:
    return call.variant(stage_seed) if call.stage.variants else 0


def _folder(call: Call, max_side: int) -> str:
    stage, name = call.stage, os.path.basename(call.name)
    pixels = (decoding.RENDERING, max_side) if call.on_pixels else None
    returns = stage.min_score is not None, stage.max_similarity is not None  # the thresholds themselves may change
    mark = keys.digest(call.kind, name, stage.version, sorted(stage.args.items()), pixels, returns).hex()[:16]
    return f"{re.sub(r'[^A-Za-z0-9_]+', '', name.rpartition(':')[2])[-40:]}-{mark}"


def without_refused(config: StreamConfig, source: Source, samples: Sequence[Sample]) -> list[Sample]:
    """Those that were refused before the run began are marked, as an early filter marks its own."""
    if not config.refused:
        return list(samples)
    own = OutputKeys(config)
    return [
        one if one.skipped or config.refused.isdisjoint(own.of(source, one, 0)) else one._replace(skipped=FILTERED)
        for one in samples
    ]
