"""Loading a transformers model in a stage's actor."""

from typing import Any

from orchestrator.lazy import torch


def device() -> str:
    """An actor sees only the GPU that its stage's `gpus` gave it."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def load(auto_class: Any, model: str, halved: bool = False) -> Any:
    """`halved` is bf16 on a GPU that has it."""
    halved = halved and torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return auto_class.from_pretrained(model, dtype=torch.bfloat16 if halved else torch.float32).to(device()).eval()
