"""Random LoRAs, and what they should do to a model's weights."""

import functools

import torch
from safetensors.torch import save_file

from orchestrator.models import catalog
from orchestrator.models.io import adapters, lora_header
from orchestrator.models.io.single_file import SingleFile
from testing.pipelines import job_of

RANK, ALPHA = 2, 3.0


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
