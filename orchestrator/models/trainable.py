"""All that a step runs: the denoiser, and what the method adds to it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from orchestrator.errors import JobError, missing_extra
from orchestrator.job import Model
from orchestrator.models.family import INT8_THRESHOLD, Family
from orchestrator.models.method import Method, method_of
from orchestrator.models.outline import Outline
from orchestrator.models.types import Inputs, Pipeline
from orchestrator.seeding import GLOBAL_GENERATORS


class TrainableModel(nn.ModuleDict):
    """Its children are named as in the pipeline, and a checkpoint's tensors after them."""

    def __init__(self, method: Method, modules: Mapping[str, nn.Module], outline: Outline | None = None) -> None:
        super().__init__(modules)
        self.method, self.family = method, method.family
        self.outline = outline
        """While the base's weights are still to be read."""

    @property
    def denoiser(self) -> nn.Module:
        return self[self.family.denoiser_folder]

    def forward(self, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        return self.method.predict(self, noisy, timesteps, inputs)

    def pipeline(self, encoders: Mapping[str, nn.Module]) -> Pipeline:
        """With the family's frozen encoders, already loaded."""
        frozen = dict(encoders["text_encoder"].named_children()) if "text_encoder" in encoders else {}
        frozen |= {"vae": encoders["vae"]} if "vae" in encoders else {}
        return self.family.pipeline(frozen | dict(self.items()))


def load(
    family: Family, model: Model, frozen: torch.dtype, seed: int, restored: Collection[str] = (), sharded: bool = False
) -> TrainableModel:
    """Weights that train are fp32 and the rest are `frozen`. New weights depend only on `seed`.

    With `sharded`, a base that can be read by rows is left unread, until a `TrainStep` places the model.
    """
    part, method = family.denoiser_folder, method_of(family, model)
    method.restored = restored
    frozen = frozen if family.halves_frozen_weights else torch.float32
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        outline = None
        if sharded and method.builds_on_outline and not model.from_scratch:
            outline = Outline.of(family, frozen if method.freezes_base else torch.float32)
        if outline:
            modules = {part: outline.module}
        elif model.from_scratch:
            modules = {part: family.denoiser_class().from_config(family.denoiser_config)}
        else:
            modules = method.load_base(frozen)
        torch.default_generator.manual_seed(seed)
        method.build(modules, frozen)
    if model.quantize != "none":
        _quantise(modules[part], family, model, frozen)
    return TrainableModel(method, modules, outline).train()


def trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def blocks_of(denoiser: nn.Module) -> list[nn.Module]:
    """The repeated blocks, which hold nearly all of the weights."""
    lists = [child for child in denoiser.children() if isinstance(child, nn.ModuleList)]
    middle = getattr(denoiser, "mid_block", None)
    return [*(block for blocks in lists for block in blocks), *([middle] if middle else [])]


def _quantise(denoiser: nn.Module, family: Family, model: Model, dtype: torch.dtype) -> None:
    """Swap the frozen linear layers of the blocks for bitsandbytes', which quantise as they move to their device."""
    try:
        import bitsandbytes as bnb
    except ImportError:
        raise JobError(missing_extra("model.quantize", "bitsandbytes")) from None

    kind, threshold = model.quantize, INT8_THRESHOLD if model.int8_threshold == "auto" else model.int8_threshold
    spared = _spared(denoiser, family, model) if kind == "nf4" else set()
    for parent in [module for block in blocks_of(denoiser) for module in block.modules()]:
        for name, old in list(parent.named_children()):
            if type(old) is nn.Linear and not old.weight.requires_grad and old not in spared:
                sizes = (old.in_features, old.out_features, old.bias is not None)
                if kind == "nf4":
                    new = bnb.nn.Linear4bit(*sizes, compute_dtype=dtype, quant_type="nf4", device="meta")
                    new.weight = bnb.nn.Params4bit(old.weight.data, quant_type="nf4", module=new)
                    # On CPUs with AVX-512 bf16, a pass without gradients would repack the weights for inference only.
                    new.support_avx512bf16_for_cpu = False
                else:
                    new = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=threshold, device="meta")
                    new.weight = bnb.nn.Int8Params(old.weight.data, requires_grad=False, has_fp16_weights=False)
                new.bias = old.bias
                setattr(parent, name, new)


def _spared(denoiser: nn.Module, family: Family, model: Model) -> set[nn.Module]:
    spared = set[nn.Module]()
    for part in family.nf4_spared if model.nf4_spared == "auto" else model.nf4_spared:
        if not (own := {module for name, module in denoiser.named_modules() if f".{part}." in f".{name}."}):
            raise JobError(
                f"model.nf4_spared: no layer of the denoiser has '{part}' in its name. Correct or remove it."
            )
        spared |= own
    return spared
