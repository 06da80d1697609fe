"""A part of the base whose tensors are read one at a time, for an export."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from accelerate import init_empty_weights
from torch import Tensor

from orchestrator.models import outline
from orchestrator.models.family import Family
from orchestrator.models.io import adapters, precisions
from orchestrator.models.io.deferred import computed
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.io.tensor_files import LazyTensors, StoredTensor
from orchestrator.models.io.weights import UNREAD
from orchestrator.models.types import ModelMixin


class UnreadPart(NamedTuple):
    module: ModelMixin
    """Its parameters have shapes, and no values."""
    tensors: LazyTensors
    """In fp32, under the names that its files are to have."""


def blank(family: Family, part: str) -> ModelMixin | None:
    """From its config alone, with its parameters on the meta device. None where only `family.load` can make it."""
    is_denoiser = part in family.denoisers
    config = family.denoiser_config if is_denoiser else family.parts.config(part)
    if outline.has_own_loader(family) or "quantization_config" in config:
        return None
    cls = family.denoiser_class() if is_denoiser else family.parts.class_of(part)
    if precisions.is_of_transformers(cls):
        with torch.device("meta"):  # which, unlike accelerate, leaves tied weights tied
            module = cls(cls.config_class.from_dict(dict(config)))
        if module.can_generate() and (own := family.files.optional_config(f"{part}/generation_config.json")):
            module.generation_config = type(module.generation_config).from_dict(own)
        return module
    with init_empty_weights(include_buffers=False):
        module = cls.from_config(config)
    if source := outline.source_of(family, part):
        module.register_to_config(_name_or_path=str(source[0].root()))  # as `from_pretrained` notes it
    return module


def of(family: Family, part: str, trained: adapters.Adapters) -> UnreadPart | None:
    """What `family.load` would give, with `trained` merged in. None where only that can, or can explain the damage."""
    if isinstance(file := family.parts.replaced.get(part), SingleFile) and not outline.has_own_loader(family):
        module = file.unread(family.parts.class_of(part), part, family.parts.config(part), torch.float32)
        state = module.state_dict()
        outlines = {name: torch.empty(one.shape, dtype=one.dtype, device="meta") for name, one in state.items()}
        base, names = LazyTensors(outlines, lambda name: computed(state[name])), {name: name for name in state}
    else:
        if (module := blank(family, part)) is None or not (stored := outline.stored_tensors(family, part)):
            return None
        if not (names := _names_in_files(module, stored)):
            return None
        base = _in_fp32({name: stored[name] for name in names.values()})
    merged = [adapters.read(family, one, part, module) for one in family.parts.merged if part != "vae"]
    changes = defaultdict[str, list[adapters.AnyAdapter]](list)
    for layer, adapter in (pair for own in (*merged, trained) for pair in own.items()):
        if f"{layer}.weight" not in names:  # such as a head that is tied to the embeddings
            return None
        changes[names[f"{layer}.weight"]].append(adapter)

    def fetch(name: str) -> Tensor:
        weight = base[name]
        for adapter in changes.get(name, ()):
            weight = adapters.merged(weight, adapter)
        return weight

    return UnreadPart(module, LazyTensors(base.outlines, fetch))


def _names_in_files(module: ModelMixin, stored: dict[str, StoredTensor]) -> dict[str, str]:
    """By the module's own names. Empty if a tensor is missing, or has another shape."""
    state = module.state_dict(keep_vars=True)
    if precisions.is_of_transformers(type(module)):  # which renames them as it loads, and back as it saves
        by_layer = {adapters.normalize(name): name for name in stored}
        names = {name: by_layer[key] for name in state if (key := adapters.normalize(name)) in by_layer}
        if len(by_layer) < len(stored):
            return {}
    else:
        module._fix_state_dict_keys_on_load(stored)  # the first DDPMs have other names for their attention
        names = {name: name for name in state if name in stored}
    found = {id(state[name]) for name in names}  # a file has tied weights once
    is_whole = all(id(one) in found or UNREAD.match(name) for name, one in state.items())
    return names if is_whole and all(stored[names[name]].shape == state[name].shape for name in names) else {}


def _in_fp32(stored: Mapping[str, StoredTensor]) -> LazyTensors:
    dtypes = {name: torch.float32 if one.dtype.is_floating_point else one.dtype for name, one in stored.items()}

    def fetch(name: str) -> Tensor:
        try:
            return stored[name].read().to(dtypes[name])
        except OSError as error:
            raise outline.unreadable(stored[name], error) from None

    outlines = {name: torch.empty(one.shape, dtype=dtypes[name], device="meta") for name, one in stored.items()}
    return LazyTensors(outlines, fetch)
