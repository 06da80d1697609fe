"""The precision of the forward pass, and fp16's loss scale."""

from dataclasses import dataclass

import torch

from orchestrator.errors import JobError
from orchestrator.logs import log
from orchestrator.models.io.precisions import DTYPES

_GROWTH_INTERVAL = 2000


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    @staticmethod
    def choose(wanted: str, device: torch.device, survives_fp16: bool = True) -> "Precision":
        cuda = device.type == "cuda"
        has_bf16 = not cuda or torch.cuda.is_bf16_supported(including_emulation=False)
        without_bf16 = "fp16" if survives_fp16 else "fp32"
        if wanted == "bf16" and not has_bf16:
            name = torch.cuda.get_device_name(device)
            raise JobError(f"train.precision is bf16, which a {name} lacks. Use {without_bf16} or auto.")
        automatic = "fp32" if not cuda else "bf16" if has_bf16 else without_bf16
        if wanted == "auto" and cuda and automatic == "fp32":
            log.info(
                "This GPU lacks bf16 and the model overflows in fp16, so it trains in fp32, with twice the memory."
            )
        return Precision(automatic if wanted == "auto" else wanted, device)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.name]

    @property
    def tolerance(self) -> float:
        """Between a fast path and the plain one. Attention's backward pass sums in no fixed order."""
        return 5e-3 if self.name == "fp32" else 5e-2

    def autocast(self) -> torch.autocast:
        # A cached cast would be recorded once in a CUDA graph, and then never follow its weight.
        enabled = self.name != "fp32"
        return torch.autocast(self.device.type, self.dtype if enabled else None, enabled, cache_enabled=False)


class LossScale:
    """Lifts fp16 gradients clear of zero. It lives on the device, so adjusting it never makes the host wait."""

    def __init__(self, precision: Precision) -> None:
        self.active = precision.name == "fp16"
        self.factor = torch.tensor(2.0**13 if self.active else 1.0, device=precision.device)
        self._calm_steps = torch.zeros((), dtype=torch.int64, device=precision.device)

    def update(self, overflowed: torch.Tensor) -> None:
        if self.active:
            calm = torch.where(overflowed, 0, self._calm_steps + 1)
            self.factor.mul_(torch.where(overflowed, 0.5, torch.where(calm == _GROWTH_INTERVAL, 2.0, 1.0)))
            self._calm_steps.copy_(calm % _GROWTH_INTERVAL)

    def state(self) -> tuple[float, int]:
        return (self.factor.item(), int(self._calm_steps.item())) if self.active else (0.0, 0)

    def restore(self, state: tuple[float, int]) -> None:
        if self.active and state[0]:
            self.factor.fill_(state[0])
            self._calm_steps.fill_(state[1])
