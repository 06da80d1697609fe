"""FLUX.1 Kontext: FLUX.1, with a reference's clean tokens after the image's."""

from collections.abc import Sequence
from typing import Any

from PIL.Image import Image

from orchestrator.lazy import torch
from orchestrator.models import tensors
from orchestrator.models.families.flux import Flux
from orchestrator.models.types import Inputs, Pipeline, Tensor


class FluxKontext(Flux):
    title = "FLUX.1 Kontext"
    pipelines = ("FluxKontextPipeline",)
    max_references = 1
    guidance = 2.5

    def image_tokens(self, noisy: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        tokens, ids = super().image_tokens(noisy, inputs)
        for reference in tensors.references(inputs):
            grid = tensors.positions((reference.shape[2] // 2, reference.shape[3] // 2), noisy)
            tokens = torch.cat([tokens, tensors.packed(reference)], 1)
            ids = torch.cat([ids, torch.nn.functional.pad(grid, (1, 0), value=1)])
        return tokens, ids

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: Any
    ) -> list[Image]:
        """Left to itself, the pipeline scales both the picture and its reference to about 1024 px."""
        side = self.sample_side(side)
        area = options.get("width", side) * options.get("height", side)
        return super().generate(pipeline, prompts, side, guidance, max_area=area, _auto_resize=False, **options)
