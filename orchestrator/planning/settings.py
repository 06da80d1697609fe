"""The settings that trade a step's speed for memory, and how much of a card there is to trade for."""

from dataclasses import dataclass

from orchestrator.job import Model, Train

GB = 10**9
CUDA_CONTEXT = 0.8 * GB
"""With its libraries' and NCCL's own buffers."""
_ALLOCATOR_SHARE = 0.07  # for its unusable gaps, and for kernels' workspaces


def outside_torch(card: float) -> float:
    return min(CUDA_CONTEXT, card / 10)


def usable(card: float) -> float:
    """The bytes of a card that tensors can count on."""
    return (1 - _ALLOCATOR_SHARE) * card - outside_torch(card)


@dataclass(frozen=True)
class MemorySettings:
    """None of them changes a step's result."""

    checkpointing: float = 0.0
    """The share of the blocks that are recomputed."""
    offloaded: int = 0
    encoders_offloaded: bool = False

    @staticmethod
    def given(train: Train, model: Model) -> "MemorySettings":
        """With nothing for each `auto`."""
        share = 0 if train.gradient_checkpointing == "auto" else train.gradient_checkpointing
        return MemorySettings(float(share), model.offload if isinstance(model.offload, int) else 0)
