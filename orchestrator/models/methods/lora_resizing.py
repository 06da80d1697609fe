"""Trained adapters under higher ranks, other alphas or more targets. The model's output stays as it is."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from orchestrator.errors import JobError
from orchestrator.job import Lora
from orchestrator.lazy import torch
from orchestrator.models.io.factors import MAGNITUDES
from orchestrator.models.methods.lora_matrices import adapters_in, begun, fill, located
from orchestrator.models.types import Inputs, Tensors
from orchestrator.seeding import seed_for


def resized(weights: Inputs, old: Lora, new: Lora, shapes: Mapping[str, Sequence[int]], seed: int) -> Tensors:
    """`shapes` are those under the new settings. A tensor that needs no change is returned as itself."""
    for key in ("type", "lokr_factor"):
        if getattr(new, key) != getattr(old, key):
            raise JobError(
                f"model.lora.{key} was {getattr(old, key) or 'unset'}, and a branch must keep it. To train another "
                "adapter on top of a finished run, give the run as model.path, without --from."
            )
    trained, names = adapters_in(weights, old), defaultdict[str, dict[str, str]](dict)
    for name in shapes:
        if place := located(name):
            names[place[0]][place[1]] = name
    if dropped := sorted(trained.keys() - names.keys()):
        raise JobError(
            f"model.lora's targets, conv_rank and text_encoder leave out {dropped[0]}, which has been trained. "
            "A branch can add layers, but not drop any."
        )
    if new.type == "dora" and (added := sorted(names.keys() - trained.keys())):
        raise JobError(
            f"A DoRA's branch cannot add layers, such as {added[0]}. Give the run as model.lora.init, without --from."
        )
    result = {}
    for layer, own in names.items():
        rank, adapter = new.rank_of(layer)[0], trained.get(layer)
        if adapter and rank < adapter.rank and "lokr_w2" not in own:
            raise JobError(
                f"model.lora.{old.rank_of(layer)[1]} was {adapter.rank}, and what was trained does not fit into "
                f"{rank}. A branch can keep the rank, or raise it."
            )
        matrices = {
            matrix: torch.empty(shapes[name])
            if matrix == MAGNITUDES
            else begun(matrix, shapes[name], torch.Generator().manual_seed(seed_for(seed, "weights", name)))
            for matrix, name in own.items()
        }
        if adapter:
            fill(matrices, 1 if "lokr_w2" in own else new.alpha_of(layer) / rank, adapter)
        for matrix, name in own.items():
            is_same = name in weights and torch.equal(weights[name], matrices[matrix])
            result[name] = weights[name] if is_same else matrices[matrix]
    return result
