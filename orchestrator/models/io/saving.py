"""What `save_pretrained` of diffusers or transformers writes, while holding one tensor at a time."""

import json
from pathlib import Path

import torch
from huggingface_hub import split_state_dict_into_shards_factory

from orchestrator.models.io import precisions, tensor_files
from orchestrator.models.io.tensor_files import LazyTensors
from orchestrator.models.types import ModelMixin

_FILE_BYTES = "10GB"  # as diffusers splits them
_FILE_BYTES_OF_TRANSFORMERS = "50GB"


def save(module: ModelMixin, tensors: LazyTensors, precision: torch.dtype, folder: Path) -> None:
    """`module` gives only its config."""
    if precisions.is_of_transformers(type(module)):
        stem, file_bytes = "model", _FILE_BYTES_OF_TRANSFORMERS
        for config in (module.config, *(getattr(module.config, name, None) for name in module.config.sub_configs)):
            if config is not None:
                config.dtype = torch.float32  # that in which it loads by default, as diffusers' parts do
        module.config.architectures = [type(module).__name__]
        module.config.save_pretrained(folder)
        if module.can_generate():
            module.generation_config.save_pretrained(folder)
    else:
        stem, file_bytes = "diffusion_pytorch_model", _FILE_BYTES
        module.save_config(folder)
    tensors = precisions.cast(tensors, precision, type(module), f"the {type(module).__name__}")
    split = split_state_dict_into_shards_factory(
        dict(tensors.outlines),
        get_storage_size=lambda one: one.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=file_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        own = LazyTensors({name: tensors.outlines[name] for name in names}, tensors.__getitem__)
        tensor_files.write(own, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))
