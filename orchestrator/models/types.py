"""Names for annotations. When the code runs they are placeholders, so they import neither torch nor diffusers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModelMixin
    from torch import Tensor, dtype
    from torch.nn import Module, ModuleDict
    from transformers import PreTrainedTokenizerBase
else:
    DiffusionPipeline = ModelMixin = Tensor = dtype = Module = ModuleDict = PreTrainedTokenizerBase = Any

Config = dict[str, Any]
"""As a model's JSON files hold it."""
Inputs = Mapping[str, Tensor]
Tensors = dict[str, Tensor]

__all__ = ["DiffusionPipeline", "ModelMixin", "Module", "ModuleDict", "PreTrainedTokenizerBase", "Tensor", "dtype"]
