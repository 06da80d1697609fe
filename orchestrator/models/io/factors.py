"""One layer's adapter of any type as plain matrices, and what it does to the layer's weight.

Matrices have peft's names, which are also LyCORIS's for LoKr and LoHa.
"""

from collections.abc import Collection
from typing import NamedTuple

from orchestrator.lazy import torch
from orchestrator.models.types import Tensor, Tensors

TITLES = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr", "loha": "LoHa"}
MAGNITUDES = "lora_magnitude_vector"
RANK_AXES = {
    **dict.fromkeys(("lora_A", "hada_w1_b", "hada_w2_b", "lokr_w2_b"), 0),
    **dict.fromkeys(("lora_B", "hada_w1_a", "hada_w2_a", "lokr_w2_a"), 1),
}
"""The other matrices are whole, and have the same shape at any rank."""
_BY_ROWS = ("lora_B", "hada_w1_a", "hada_w2_a", MAGNITUDES)


class Adapter(NamedTuple):
    """A plain LoRA's."""

    down: Tensor
    up: Tensor
    alpha: float
    """The layer's weight changes by alpha / rank × up × down."""

    @property
    def rank(self) -> int:
        return len(self.down)

    @property
    def matrices(self) -> Tensors:
        return {"lora_A": self.down, "lora_B": self.up}

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def change(self) -> Tensor:
        return self.scale * self.up.float().flatten(1) @ self.down.float().flatten(1)

    def folded(self) -> "Adapter":
        """The same change with alpha equal to the rank, for a program that reads no alpha."""
        return Adapter(self.down, self.up * self.scale, float(self.rank))

    def with_alpha(self, alpha: float) -> "Adapter":
        """The same change."""
        return self if alpha == self.alpha else Adapter(self.down, self.up * (self.alpha / alpha), alpha)

    def of_rows(self, rows: Tensor) -> "Adapter":
        return self._replace(up=self.up[rows])


class Variant(NamedTuple):
    """A DoRA's, LoKr's or LoHa's. Any of them may have magnitudes, which are one number for each row."""

    matrices: Tensors
    alpha: float
    rank: int
    rows: Tensor | None = None
    """Those of a Kronecker product that are this layer's. They are no such product themselves."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def change(self) -> Tensor:
        """Before any magnitudes."""
        own = {name: one.float().flatten(1) for name, one in self.matrices.items() if name != MAGNITUDES}
        if "lora_A" in own:
            return self.scale * own["lora_B"] @ own["lora_A"]
        if "hada_w1_a" in own:
            return self.scale * (own["hada_w1_a"] @ own["hada_w1_b"]) * (own["hada_w2_a"] @ own["hada_w2_b"])
        second = own["lokr_w2"] if "lokr_w2" in own else own["lokr_w2_a"] @ own["lokr_w2_b"]
        product = torch.kron(self.scale * own["lokr_w1"].contiguous(), second.contiguous())
        return product if self.rows is None else product[self.rows]

    def of_rows(self, rows: Tensor) -> "Variant":
        own = {name: one[rows] if name in _BY_ROWS else one for name, one in self.matrices.items()}
        chosen = None if "lokr_w1" not in own else rows if self.rows is None else self.rows[rows]
        return self._replace(matrices=own, rows=chosen)


AnyAdapter = Adapter | Variant
Adapters = dict[str, AnyAdapter]
"""Of one part, by the name of the layer."""


def adapter_of(matrices: Tensors, alpha: float, rank: int) -> AnyAdapter:
    if type_of(matrices) == "lora":
        return Adapter(matrices["lora_A"], matrices["lora_B"], alpha)
    return Variant({name: one.flatten() if name == MAGNITUDES else one for name, one in matrices.items()}, alpha, rank)


def type_of(matrices: Collection[str]) -> str:
    """As `model.lora.type` has it."""
    if any(name.startswith("lokr_") for name in matrices):
        return "lokr"
    if any(name.startswith("hada_") for name in matrices):
        return "loha"
    return "dora" if MAGNITUDES in matrices else "lora"


def merged(weight: Tensor, adapter: AnyAdapter) -> Tensor:
    adapted = weight.float() + adapter.change.view(weight.shape).to(weight.device)
    if (magnitudes := adapter.matrices.get(MAGNITUDES)) is not None:
        adapted *= gains(magnitudes.to(weight.device), adapted).view(-1, *[1] * (weight.ndim - 1))
    return adapted.to(weight.dtype).detach()


def row_norms(weight: Tensor) -> Tensor:
    norms: Tensor = weight.detach().flatten(1).float().norm(dim=1)  # the compiler cannot trace the lazy `torch`
    return norms


def gains(magnitudes: Tensor, adapted: Tensor) -> Tensor:
    """What DoRA multiplies each row of the adapted weight by. A row of zeros stays one."""
    return magnitudes.flatten() / row_norms(adapted).clamp_min(1e-12)
