"""Trained adapters under a higher rank, another alpha or more targets. The model's output stays as it is."""

from collections.abc import Mapping, Sequence

from orchestrator.errors import JobError
from orchestrator.job import Lora
from orchestrator.lazy import torch
from orchestrator.models.types import Inputs, Tensors
from orchestrator.seeding import seed_for


def resized(weights: Inputs, old: Lora, new: Lora, shapes: Mapping[str, Sequence[int]], seed: int) -> Tensors:
    """`shapes` are those of the new settings' targets. A tensor that needs no change is returned as itself."""
    if new.rank < old.rank:
        raise JobError(
            f"model.lora.rank was {old.rank}, and what was trained does not fit into {new.rank}. "
            "A branch can keep the rank, or raise it."
        )
    if not new.init and (dropped := sorted(weights.keys() - shapes.keys())):  # with it, they stay adapted
        raise JobError(
            f"model.lora's targets and text_encoder leave out {dropped[0].partition('.lora_')[0]}, which has been "
            "trained. A branch can add layers, but not drop any."
        )
    factor = ((old.alpha or old.rank) / old.rank) / ((new.alpha or new.rank) / new.rank)
    result = {}
    for name in {**weights, **shapes}:
        is_up, trained = ".lora_B." in name, weights.get(name)
        if trained is not None and new.rank == old.rank and (factor == 1 or not is_up):
            result[name] = trained
            continue
        shape = list(shapes[name] if trained is None else trained.shape)
        shape[is_up] = new.rank
        # As peft begins them.
        generator = torch.Generator().manual_seed(seed_for(seed, "weights", name))
        result[name] = torch.zeros(shape) if is_up else torch.randn(shape, generator=generator) / new.rank
        if trained is not None:
            result[name].narrow(int(is_up), 0, old.rank).copy_(trained * factor if is_up else trained)
    return result
