"""A vision encoder's states for a clip's first frame, which Wan 2.1's image-to-video models attend to."""

import math
from collections.abc import Sequence

from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.tensors import as_clips
from orchestrator.models.types import Inputs, Module, Tensors


class FirstFrames(EncoderSpec):
    module, title, fields = "image_encoder", "image encoder", ("image",)

    def encode(self, module: Module, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        return {"image_states": self.family.encode_first_frames(module, as_clips(inputs["image"])[:, 0])}

    def values(self, side: int) -> int:
        return math.prod(self.family.conditions(side, side, 1)["image_states"])
