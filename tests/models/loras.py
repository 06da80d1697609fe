"""Random LoRAs, and what they should do to a model's weights."""

import copy
import functools

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file

from orchestrator.models import catalog, trainable
from orchestrator.models.io import adapters, lora_header
from orchestrator.models.io.single_file import SingleFile
from orchestrator.models.method import method_of
from testing.pipelines import job_of

RANK, ALPHA = 2, 3.0
TYPES = ("lora", "dora", "lokr", "loha")


def drawn(shape, seed=0):
    """The down and up matrices for a weight of this shape."""
    draw, (rows, *rest) = torch.Generator().manual_seed(seed), shape
    return torch.randn(RANK, *rest, generator=draw), torch.randn(rows, RANK, *[1] * (len(rest) - 1), generator=draw)


def change(down, up, alpha=ALPHA):
    return alpha / len(down) * up.flatten(1) @ down.flatten(1)


def keyed(stem, down, up, names=(".lora_down.weight", ".lora_up.weight"), alpha=ALPHA):
    return {stem + names[0]: down, stem + names[1]: up} | ({f"{stem}.alpha": torch.tensor(alpha)} if alpha else {})


def saved(path, tensors, notes=None):
    save_file({key: one.contiguous().clone() for key, one in tensors.items()}, path, notes)
    return path


@functools.cache
def family_of(base):
    return catalog.identify(job_of(base, "data", "run").model)


@functools.cache
def part_of(base, part):
    """Shared, so it must not be changed."""
    return family_of(base).load(part, torch.float32)


def changes_in(base, path):
    """What the file would add to each weight, by part and layer."""
    family, file = family_of(base), SingleFile.find(str(path), "model.merge")
    return {
        f"{part}.{name}": change(*adapter)
        for part in lora_header.parts_in(family, file)
        for name, adapter in adapters.read(family, file, part, part_of(base, part)).items()
    }


def built(base, **lora):
    """The model with these settings, before its first step."""
    model = job_of(base, "data", "run", "model.method=lora").replace({"model.lora": lora}).model
    family = catalog.identify(model) if model.lora.text_encoder else family_of(base)
    parts = (family.denoiser_folder, *(family.clip_parts if family.trains_clips else ()))
    method, modules = method_of(family, model), {part: copy.deepcopy(part_of(base, part)) for part in parts}
    method.build(modules, torch.float32)
    return trainable.TrainableModel(method, modules).eval()


def as_if_trained(base, **lora):
    model, draw = built(base, **{"rank": RANK, "alpha": ALPHA} | lora), torch.Generator().manual_seed(0)
    for parameter in trainable.trainable_parameters(model).values():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=draw)
    return model


def weights_of(model):
    """As a checkpoint has them."""
    return {name: one.detach().clone() for name, one in trainable.trainable_parameters(model).items()}


def merged_by_peft(modules):
    """The weight of each adapted layer, by part and layer."""
    weights = {}
    for name, layer in torch.nn.ModuleDict(modules).named_modules():
        if isinstance(layer, BaseTunerLayer):
            (layer := copy.deepcopy(layer)).merge()
            weights[name] = layer.base_layer.weight.detach()
    return weights


def merged_from(base, path):
    """The same, as `model.merge` makes them from a file."""
    family, file = family_of(base), SingleFile.find(str(path), "model.merge")
    return {
        f"{part}.{name}": adapters.merged(part_of(base, part).get_parameter(f"{name}.weight"), adapter)
        for part in lora_header.parts_in(family, file)
        for name, adapter in adapters.read(family, file, part, part_of(base, part)).items()
    }
