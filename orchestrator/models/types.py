"""Names for annotations. When the code runs they are placeholders, so they import neither torch nor diffusers."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline as Pipeline
    from diffusers import ModelMixin
    from torch import Tensor, dtype
    from torch.nn import Module, ModuleDict
    from transformers import PreTrainedTokenizerBase as Tokenizer
else:
    Pipeline = ModelMixin = Tensor = dtype = Module = ModuleDict = Tokenizer = Any

Json = dict[str, Any]
"""A model's config, or a file's header."""
Inputs = Mapping[str, Tensor]
Tensors = dict[str, Tensor]

__all__ = ["ModelMixin", "Module", "ModuleDict", "Pipeline", "Tensor", "Tokenizer", "dtype"]
