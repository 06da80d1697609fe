"""Denoisers that are built without their weights, so that each process reads only some of them at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orchestrator.errors import JobError
from orchestrator.models.family import Family
from orchestrator.models.io import adapters, tensor_files
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.tensor_files import StoredTensor
from orchestrator.models.types import ModelMixin


@dataclass(frozen=True)
class Outline:
    modules: dict[str, ModelMixin]
    """With their buffers. Each parameter is one zero, repeated: on the meta device, peft would put adapters there."""
    stored: dict[nn.Parameter, StoredTensor]
    merged: dict[nn.Parameter, list[adapters.AnyAdapter]]

    @staticmethod
    def of(family: Family, precision: torch.dtype) -> "Outline | None":
        """As `family.load` would make them. None where only that can: it converts other files, and explains damage."""
        whole = Outline({}, {}, {})
        for part in family.denoisers:
            if not (own := Outline._of_part(family, part, precision)):
                return None
            whole = Outline(whole.modules | own.modules, whole.stored | own.stored, whole.merged | own.merged)
        return whole

    @staticmethod
    def _of_part(family: Family, part: str, precision: torch.dtype) -> "Outline | None":
        from accelerate import init_empty_weights

        stored = stored_tensors(family, part)
        if stored is None or "quantization_config" in family.denoiser_config:
            return None
        usual = torch.get_default_dtype()
        torch.set_default_dtype(precision)
        try:
            with init_empty_weights(include_buffers=False):
                module = family.denoiser_class().from_config(family.denoiser_config)
        finally:
            torch.set_default_dtype(usual)
        module._fix_state_dict_keys_on_load(stored)  # the first DDPMs have other names for their attention
        state, places, buffers = module.state_dict(keep_vars=True), {}, []
        if any(name not in stored or stored[name].shape != one.shape for name, one in state.items()):
            return None
        for name, one in state.items():
            dtype = torch.float32 if set(name.split(".")) & set(module._keep_in_fp32_modules or ()) else precision
            dtype = dtype if stored[name].dtype.is_floating_point else one.dtype
            if isinstance(one, nn.Parameter):
                new: Tensor = nn.Parameter(torch.zeros((), dtype=dtype).expand(one.shape), one.requires_grad)
                places[new] = stored[name]
            else:
                buffers.append((stored[name], new := torch.empty(one.shape, dtype=dtype)))
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, new)
        _read(buffers)
        merged: dict[nn.Parameter, list[adapters.AnyAdapter]] = {}
        for file in family.parts.merged:
            for name, adapter in adapters.read(family, file, part, module).items():
                merged.setdefault(module.get_parameter(f"{name}.weight"), []).append(adapter)
        return Outline({part: module}, places, merged)  # type: ignore[arg-type]

    def read(self, targets: Mapping[nn.Parameter, Tensor], rows_of: Callable[[int], range]) -> None:
        """Some rows of each of these parameters."""
        _read([(self.stored[one].rows(rows_of(len(one))), target) for one, target in targets.items()])
        for one, target in targets.items():
            for adapter in self.merged.get(one, ()) if len(target) else ():
                rows = rows_of(len(one))
                target.copy_(adapters.merged(target, adapter.of_rows(torch.arange(rows.start, rows.stop))))


def has_own_loader(family: Family) -> bool:
    """Another package's family may change the weights as it loads them."""
    return not all(one.__module__.startswith("orchestrator.") for one in (family.load, family.load_weights))


def source_of(family: Family, part: str) -> tuple[ModelFiles, str] | None:
    """The model and the subfolder that a part's weights lie in. None for a single file."""
    own = family.files, family.denoiser_subfolder if part == family.denoiser_folder else part
    return source if isinstance(source := family.parts.replaced.get(part, own), tuple) else None


def stored_tensors(family: Family, part: str) -> dict[str, StoredTensor] | None:
    """None unless the part is whole safetensors files in a folder."""
    if has_own_loader(family) or not (source := source_of(family, part)):
        return None
    files = source[0].safetensors(source[1])
    try:
        return {name: one for file in files for name, one in tensor_files.header(file)[0].items()} or None
    except (OSError, ValueError):
        return None


def _read(wanted: list[tuple[StoredTensor, Tensor]]) -> None:
    try:
        tensor_files.read_into(wanted)
    except OSError as error:
        raise unreadable(wanted[0][0], error) from None


def unreadable(tensor: StoredTensor, error: OSError) -> JobError:
    cause = f"Cannot read the weights in {tensor.file.parent}: {error.strerror or error}"
    return JobError(f"{cause}. Restore its files, or download them again.")
