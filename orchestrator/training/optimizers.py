"""The optimisers, each from its own library, and the running average of the weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from orchestrator.job import Train


def by_rate(parameters: Mapping[str, Tensor], factors: Mapping[str, float]) -> dict[float, list[Tensor]]:
    """The parameters by the factor on their learning rate. `factors` has the parts for which it is not 1."""
    groups: dict[float, list[Tensor]] = {}
    for name, parameter in parameters.items():
        groups.setdefault(factors.get(name.partition(".")[0], 1), []).append(parameter)
    return groups


def optimizer_of(train: Train, groups: Iterable[Sequence[Tensor]]) -> Any:
    """Each step sets the groups' rates."""
    parameters, rate, decay = [{"params": group} for group in groups], train.learning_rate, train.weight_decay
    if train.optimizer == "adamw":
        return torch.optim.AdamW(parameters, rate, train.betas, train.epsilon, decay, fused=True)
    if train.optimizer == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(parameters, rate, train.betas, train.epsilon, decay)
    if train.optimizer == "adafactor":
        from transformers.optimization import Adafactor

        return Adafactor(parameters, rate, weight_decay=decay, scale_parameter=False, relative_step=False)
    from prodigyopt import Prodigy

    advised = {"use_bias_correction": True, "safeguard_warmup": True}  # as its authors advise for diffusion models
    return Prodigy(parameters, rate, train.betas, eps=train.epsilon, weight_decay=decay, **advised)


class EMA:
    """An exponential moving average. Its decay rises from 0.18 at the first step, so it soon forgets the start."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._live, self._decay = [one.detach() for one in parameters.values()], decay
        self.weights = {name: one.detach().clone() for name, one in parameters.items()}

    def follow_layout(self, parameters: Mapping[str, Tensor]) -> None:
        self._live = [one.detach() for one in parameters.values()]
        for name, parameter in parameters.items():  # one at a time, as a second whole copy may not fit
            if self.weights[name].stride() != parameter.stride():
                self.weights[name] = torch.empty_like(parameter).copy_(self.weights[name])

    def update(self, step: int) -> None:
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.weights.values()), self._live, 1 - decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Values are swapped, and not tensors, because CUDA graphs hold the weights' addresses."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, ema in zip(self._live, self.weights.values(), strict=True):
            saved = live.clone()
            live.copy_(ema)
            ema.copy_(saved)
