"""The VAE: the moments of an image's latents and, for a ControlNet that reads latents, the control image's.

A clip's entry also has any latents of its first frame that the denoiser takes as a condition.
"""

import math
from collections.abc import Sequence

from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.family import Family
from orchestrator.models.tensors import as_clips, normalized
from orchestrator.models.types import Inputs, Module, Tensors


class Latents(EncoderSpec):
    module, title = "vae", "VAE"

    def __init__(self, kind: str, family: Family) -> None:
        super().__init__(kind, family)
        self.fields = ("image", "control") if family.control == "latents" else ("image",)

    def encode(self, module: Module, inputs: Inputs, captions: Sequence[str]) -> Tensors:
        if self.family.frame_multiple:
            return self.family.encode_clips(module, as_clips(inputs["image"]))
        image, *control = (self.family.encode_images(module, normalized(inputs[name])) for name in self.fields)
        return {"moments": image} | ({"control": control[0][:, : self.family.channels]} if control else {})

    def values(self, side: int) -> int:
        family, size = self.family, (side, side, self.family.longest_clip)
        copies = len(self.fields) + family.draws_latents + ("condition" in family.conditions(*size))
        return copies * math.prod(family.clip_shape(*size))

    def compiled_part(self, module: Module) -> Module | None:
        """A video VAE's blocks pass on their last frames in a list that they change, which would compile each apart."""
        return None if self.family.frame_multiple else module.get_submodule("encoder")
