"""LoRA adapters as plain matrices: read from a file in any usual layout, written in two, or merged into weights."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol

from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.types import Inputs, Json, Module, Tensor

_METADATA = "lora_adapter_metadata"
_PEFT_CONFIG = "adapter_config.json"  # where peft keeps alpha
_OWNERS = (
    ("text_encoder_2", r"text_encoder_2\.|lora_te2_"),
    ("text_encoder", r"text_encoder\.|lora_te1?_"),
    ("", r"(unet|transformer|diffusion_model|base_model\.model)\.|lora_(unet|transformer)_|"),
)
_ROLE = re.compile(r"[._]lora(?:_linear_layer)?[._](?P<matrix>A|B|down|up)(?:\.default)?\.weight")


class PipelineLayout(Protocol):
    """What a LoRA's file is read and written by. A `Family` is one."""

    title: ClassVar[str]
    kohya_prefix: ClassVar[str]
    denoiser_folder: str
    text_parts: tuple[str, ...]
    clip_parts: tuple[str, ...]

    def pipeline_class(self) -> type: ...


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    alpha: float
    """The layer's weight changes by alpha / rank × up × down."""

    @property
    def scale(self) -> float:
        return self.alpha / len(self.down)


Adapters = dict[str, Adapter]
"""Of one part, by the name of the layer."""


def layers_of(module: Module) -> dict[str, Module]:
    kinds = torch.nn.Linear | torch.nn.Conv2d
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, kinds)}


def parts_in(family: PipelineLayout, file: SingleFile) -> set[str]:
    return {_owner(name)[0] or family.denoiser_folder for name in file.header() if name != "__metadata__"}


def read(family: PipelineLayout, file: SingleFile, part: str, module: Module) -> Adapters:
    """A file's adapters for one part. Whatever in it does not fit that part is an error, and never dropped."""
    from safetensors.torch import load_file

    owner = "" if part == family.denoiser_folder else part
    tensors = {name: one for name, one in load_file(file.on_disk()).items() if _owner(name)[0] == owner}
    if strays := parts_in(family, file) - {family.denoiser_folder, *family.clip_parts}:
        raise JobError(f"The LoRA {file.location} adapts a {min(strays)}, which it cannot in {family.title}.")
    stored = json.loads(file.header().get("__metadata__", {}).get(_METADATA, "{}"))
    settings = {name.removeprefix(f"{part}."): one for name, one in stored.items() if name.startswith(f"{part}.")}
    if file.location.name == "adapter_model.safetensors" and (peft := file.location.parent / _PEFT_CONFIG).exists():
        settings = json.loads(peft.read())
    found = _match(tensors, module, settings)
    if isinstance(found, str) and not owner and hasattr(cls := family.pipeline_class(), "lora_state_dict"):
        try:  # the original models' layer names, which diffusers knows
            converted = cls.lora_state_dict(tensors, unet_config=module.config, return_alphas=True)
            state, alphas = converted[:2] if isinstance(converted, tuple) else (converted, None)
            found = _match(state | (alphas or {}), module, settings) if state else found
        except (ValueError, KeyError, NotImplementedError, RuntimeError):
            pass
    if isinstance(found, str):
        raise JobError(f"{file.location} is not a plain LoRA for this {family.title} model: {found} does not fit it.")
    return found


def merge(module: Module, adapters: Adapters) -> None:
    for name, adapter in adapters.items():
        weight = module.get_parameter(f"{name}.weight")
        change = adapter.scale * adapter.up.float().flatten(1) @ adapter.down.float().flatten(1)
        weight.data = (weight.float() + change.view(weight.shape)).to(weight.dtype).detach()


def write_diffusers(adapters: Mapping[str, Adapters], path: Path) -> None:
    """For `load_lora_weights`, which takes alpha from the metadata, and without it would take the rank."""
    tensors, settings = dict[str, Tensor](), dict[str, object]()
    for part, own in adapters.items():
        for name, adapter in own.items():
            stem = f"{part}.{_canonical(part, name)}"
            tensors |= {f"{stem}.lora_A.weight": adapter.down, f"{stem}.lora_B.weight": adapter.up}
        targets = sorted(name.removeprefix("text_model.") for name in own)
        config = {"r": len(adapter.down), "lora_alpha": adapter.alpha, "target_modules": targets}
        settings |= {f"{part}.{key}": value for key, value in config.items()}
    _write(tensors, path, {_METADATA: json.dumps(settings)})


def write_kohya(family: PipelineLayout, adapters: Mapping[str, Adapters], path: Path) -> None:
    tensors: dict[str, Tensor] = {}
    first = "lora_te_" if family.text_parts == ("text_encoder",) else "lora_te1_"
    for part, own in adapters.items():
        prefix = {"text_encoder": first, "text_encoder_2": "lora_te2_"}.get(part, family.kohya_prefix)
        for name, adapter in own.items():
            stem = prefix + (_canonical(part, name).replace(".", "_") if prefix.endswith("_") else name)
            tensors |= {f"{stem}.lora_down.weight": adapter.down, f"{stem}.lora_up.weight": adapter.up}
            tensors[f"{stem}.alpha"] = torch.tensor(float(adapter.alpha))
    sizes = {"ss_network_dim": str(len(adapter.down)), "ss_network_alpha": str(adapter.alpha)}
    _write(tensors, path, {"ss_network_module": "networks.lora", **sizes})


def _write(tensors: dict[str, Tensor], path: Path, notes: dict[str, str]) -> None:
    """safetensors orders the notes at random. Sorted, the same weights give the same file, and so the same hash."""
    from safetensors.torch import save_file

    save_file(tensors, path, {"format": "pt"} | notes)
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        file.seek(8)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(length))


def _canonical(part: str, name: str) -> str:
    """transformers dropped a level from one CLIP class's names, and other programs still expect it."""
    return f"text_model.{name.removeprefix('text_model.')}" if part.startswith("text_encoder") else name


def _owner(key: str) -> tuple[str, str]:
    """The text part that a key belongs to, or '' for the denoiser, and the rest of the key."""
    return next((part, key[match.end() :]) for part, prefix in _OWNERS if (match := re.match(prefix, key)))


def _normalize(name: str) -> str:
    """The same for every layout's name of a layer."""
    name = name.replace(".", "_").replace("_processor", "").removeprefix("text_model_")
    return re.sub("to_out_0$", "to_out", name)


def _match(tensors: Inputs, module: Module, settings: Json) -> Adapters | str:
    """The adapters, or the first key that does not fit."""
    layers = layers_of(module)
    names = {_normalize(name): name for name in layers}
    found: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        rest = _owner(key)[1]
        role = _ROLE.search(rest)
        stem = _normalize(rest[: role.start()] if role else rest.removesuffix(".alpha"))
        if stem not in names or not (role or key.endswith(".alpha")):
            return key
        kind = "alpha" if not role or key.endswith(".alpha") else "down" if role["matrix"] in ("A", "down") else "up"
        found[names[stem]][kind] = tensor
    adapters = {}
    for name, own in found.items():
        down, up, weight = own.get("down"), own.get("up"), layers[name].get_parameter("weight")
        if down is None or up is None or (len(up), down[0].numel()) != (len(weight), weight[0].numel()):
            return name
        patterns = settings.get("alpha_pattern", {})
        special = [one for key, one in patterns.items() if re.fullmatch(rf"(.*\.)?{key}", name)]
        alpha = float(own.get("alpha", (*special, settings.get("lora_alpha", len(down)))[0]))
        adapters[name] = Adapter(down, up, alpha * len(down) ** 0.5 if settings.get("use_rslora") else alpha)
    return adapters
