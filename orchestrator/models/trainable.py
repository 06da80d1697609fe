"""All that a step runs: the denoiser, and what the method adds to it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from orchestrator.job import Model
from orchestrator.models import experts
from orchestrator.models.family import Family
from orchestrator.models.method import Method, method_of
from orchestrator.models.outline import Outline
from orchestrator.models.quantize import quantize
from orchestrator.models.types import Inputs, Pipeline
from orchestrator.seeding import GLOBAL_GENERATORS, seed_for


class TrainableModel(nn.ModuleDict):
    """Its children are named as in the pipeline, and a checkpoint's tensors after them."""

    def __init__(self, method: Method, modules: Mapping[str, nn.Module], outline: Outline | None = None) -> None:
        super().__init__(modules)
        self.method, self.family = method, method.family
        self.outline = outline
        """While the base's weights are still to be read."""

    @property
    def denoiser(self) -> nn.Module:
        """Of several, the first."""
        return self[self.family.denoiser_folder]

    @property
    def denoisers(self) -> list[nn.Module]:
        return [self[part] for part in self.family.denoisers]

    def forward(self, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return self.method.predict(self, noisy, timesteps, inputs)

    def pipeline(self, encoders: Mapping[str, nn.Module]) -> Pipeline:
        """With the family's frozen encoders, already loaded. An expert that does not train is loaded if it is not."""
        frozen = dict(encoders["text_encoder"].named_children()) if "text_encoder" in encoders else {}
        frozen |= {name: one for name, one in encoders.items() if name != "text_encoder"}
        for part in set(self.untrained_experts) - set(frozen):
            frozen[part] = self.load_untrained(part, next(encoders["vae"].parameters()).dtype)
        return self.family.pipeline(frozen | dict(self.items()))

    @property
    def untrained_experts(self) -> list[str]:
        """The parts that only sampling needs."""
        return [one.part for one in self.family.experts if one.part not in self]

    def load_untrained(self, part: str, precision: torch.dtype) -> nn.Module:
        """On the host, and quantised as the one that trains is."""
        with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
            module = self.family.load(part, precision).requires_grad_(False).eval()
        if self.method.model.quantize != "none":
            quantize(module, self.family, self.method.model, precision)
        return module


def load(
    family: Family, model: Model, frozen: torch.dtype, seed: int, restored: Collection[str] = (), sharded: bool = False
) -> TrainableModel:
    """Weights that train are fp32 and the rest are `frozen`. New weights depend only on `seed`.

    With `sharded`, a base that can be read by rows is left unread, until a `TrainStep` places the model.
    """
    method = method_of(family, model)
    method.restored = restored
    frozen = frozen if family.halves_frozen_weights else torch.float32
    outline, modules = None, dict[str, nn.Module]()
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if sharded and method.builds_on_outline and not model.from_scratch:
            outline = Outline.of(family, frozen if method.freezes_base else torch.float32)
        for alone in experts.each_alone(family):  # so that one is quantised before the next takes the host's memory
            method.family = alone
            modules |= _built(method, frozen, seed_for(seed, *alone.denoisers) if family.experts else seed, outline)
    method.family = family
    return TrainableModel(method, modules, outline).train()


def _built(method: Method, frozen: torch.dtype, seed: int, outline: Outline | None) -> dict[str, nn.Module]:
    family, model, part = method.family, method.model, method.family.denoiser_folder
    torch.default_generator.manual_seed(seed)
    if outline:
        modules = {part: outline.modules[part]}
    elif model.from_scratch:
        modules = {part: family.denoiser_class().from_config(family.denoiser_config)}
    else:
        modules = method.load_base(frozen)
    torch.default_generator.manual_seed(seed)
    method.build(modules, frozen)
    if model.quantize != "none":
        quantize(modules[part], family, model, frozen)
    return modules


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def blocks_of(denoiser: nn.Module) -> list[nn.Module]:
    """The repeated blocks, which hold nearly all of the weights."""
    groups = (child.values() if isinstance(child, nn.ModuleDict) else [child] for child in denoiser.children())
    lists = [one for group in groups for one in group if isinstance(one, nn.ModuleList)]
    middle = getattr(denoiser, "mid_block", None)
    return [*(block for blocks in lists for block in blocks), *([middle] if middle else [])]
