"""The frozen encoders: a micro-batch's pixels and tokens to what the denoiser takes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from orchestrator.models.family import Family
from orchestrator.training.precision import Precision

_TOKENS = ("input_ids", "attention_mask")


class Encoders:
    def __init__(self, family: Family, precision: Precision) -> None:
        self._family, self._precision = family, precision
        self._loaded: dict[str, nn.Module] = {}

    def get(self, name: str) -> nn.Module:
        if name not in self._loaded:
            encoder = self._family.load_encoder(name, self._precision.dtype)
            self._loaded[name] = encoder.requires_grad_(False).eval().to(self._precision.device)
        return self._loaded[name]

    def all(self) -> dict[str, nn.Module]:
        return {name: self.get(name) for name in self._family.encoders}

    @torch.no_grad()
    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        family = self._family
        encoded = (inputs["image"].permute(0, 3, 1, 2).float() / 127.5 - 1).contiguous()
        if "vae" in family.encoders:
            encoded = family.encode_images(self.get("vae"), encoded)
        result = {name: inputs[name] for name in ("weights", "noise", "quantiles")}
        result["clean"] = family.latents(encoded, inputs.get("latent_noise"))
        if family.captioned:
            tokens = {name: inputs[name] for name in _TOKENS if name in inputs}
            result |= family.encode_captions(self.get("text_encoder"), tokens)
        return result
