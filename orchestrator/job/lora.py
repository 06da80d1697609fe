"""The settings of `model.lora`. The docstrings under the fields become docs/job.md."""

import functools
import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from orchestrator.job.values import (
    Auto,
    Beta,
    Count,
    PathText,
    Positive,
    Section,
    as_list,
    at_most,
)

Rank = Annotated[int, Field(ge=1, le=16_384)]
_WIDE_CONVOLUTION = r"conv[12]|conv_in|conv_out|(down|up)samplers\.\d+\.conv"  # a UNet's of 3 × 3


@functools.lru_cache(maxsize=1 << 15)  # that of `re` holds fewer than a job may have
def layers_called(pattern: str) -> re.Pattern[str]:
    """Its `fullmatch` finds the layers whose names end in the pattern."""
    return re.compile(rf"(.*\.)?(?:{pattern})")


class Lora(Section):
    type: Literal["lora", "dora", "lokr", "loha"] = "lora"
    """The [kind of adapter](adapters.md)."""
    rank: Rank = 16
    """Rank of the adapter matrices."""
    alpha: Positive | None = None
    """The adapter's output is scaled by alpha / rank. Unset, it equals each layer's rank."""
    rank_pattern: Annotated[dict[str, Rank], at_most(10_000, "patterns")] = {}
    """Other ranks for some layers, named as in `targets`, such as `{to_k: 4}`. The first that matches counts."""
    alpha_pattern: Annotated[dict[str, Positive], at_most(10_000, "patterns")] = {}
    """The same for `alpha`."""
    conv_rank: Rank | None = None
    """Also adapt a UNet's residual blocks and samplers, with this rank for their 3 × 3 convolutions, as LoCon does."""
    conv_alpha: Positive | None = None
    """The alpha of those convolutions. Unset, it equals `conv_rank`."""
    lokr_factor: Count | None = None
    """The largest side of LoKr's first matrix. Unset, each layer is split as evenly as it can be."""
    dropout: Beta = 0.0
    """Dropout on the adapter's input."""
    targets: Auto | Annotated[list[str], BeforeValidator(as_list), Field(min_length=1), at_most(10_000, "targets")] = (
        "auto"
    )
    """The denoiser's layers to adapt: endings of their names, which may be regular expressions, or `all-linear`."""
    text_encoder: bool = False
    """Adapt the attention of the CLIP text encoders too. Their outputs are then not cached."""
    init: PathText | None = None
    """An adapter to start from: a .safetensors file in diffusers', peft's, kohya's or ComfyUI's layout, or an earlier
    run."""

    def rank_of(self, layer: str) -> tuple[int, str]:
        """With the key that sets it. A layer's name begins with its part's, as `unet.conv_in` does."""
        for pattern, rank in self.rank_pattern.items():
            if layers_called(pattern).fullmatch(layer):
                return rank, f"rank_pattern.{pattern}"
        if self.conv_rank and layers_called(_WIDE_CONVOLUTION).fullmatch(layer):
            return self.conv_rank, "conv_rank"
        return self.rank, "rank"

    def alpha_of(self, layer: str) -> float:
        for pattern, alpha in self.alpha_pattern.items():
            if layers_called(pattern).fullmatch(layer):
                return alpha
        is_wide = self.conv_rank and layers_called(_WIDE_CONVOLUTION).fullmatch(layer)
        return (self.conv_alpha if is_wide else self.alpha) or self.rank_of(layer)[0]
