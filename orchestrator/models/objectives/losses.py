"""How far a prediction is from its target, for each sample. `train.loss` chooses."""

from typing import NamedTuple, Protocol

from torch import Tensor
from torch.nn import functional


class LossInputs(NamedTuple):
    prediction: Tensor
    target: Tensor
    noisy: Tensor
    clean: Tensor
    timesteps: Tensor
    mask: Tensor | None
    """In the target's shape."""
    weights: Tensor | None
    """0 for padding. They are applied afterwards."""


class Loss(Protocol):
    def __call__(self, given: LossInputs, /) -> Tensor: ...


def mask_like(pixels: Tensor, target: Tensor) -> Tensor:
    """From (n, 1, height, width). Each latent, in any channel and frame, gets the mean of the pixels it covers."""
    mask = functional.adaptive_avg_pool2d(pixels[:, :1].float(), (target.shape[-2], target.shape[-1]))
    return (mask[:, :, None] if target.ndim == 5 else mask).expand_as(target)


def squared_error(prediction: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    return _mean((prediction.float() - target).square(), mask)


def mse(given: LossInputs) -> Tensor:
    return squared_error(given.prediction, given.target, given.mask)


def huber(delta: float, given: LossInputs) -> Tensor:
    """Twice torch's, so that it is `mse` for errors up to `delta`."""
    errors = functional.huber_loss(given.prediction.float(), given.target, reduction="none", delta=delta)
    return 2 * _mean(errors, given.mask)


def _mean(errors: Tensor, mask: Tensor | None) -> Tensor:
    return (errors if mask is None else errors * mask).mean(dim=tuple(range(1, errors.ndim)))
