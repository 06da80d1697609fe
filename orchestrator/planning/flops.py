"""The arithmetic that a micro-batch asks of the model, and the most that a device can do."""

import functools
import math
import time

import torch

from orchestrator.job import Job
from orchestrator.models.family import Family
from orchestrator.models.types import Inputs
from orchestrator.planning.empty import largest_bucket, traced

# TFLOP/s of dense 16-bit products that are summed in fp32, as NVIDIA publishes them. The first name that matches holds.
_PUBLISHED = {
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "A10": 125,
    "T4": 65,
    "RTX 5090": 209,
    "RTX 4090": 165,
    "RTX 3090": 71,
}
_OTHER_CHIPS = {"Laptop", "MIG", "Ti", "D"}  # under the same name
_TIMED_PRODUCTS = 5


class FlopCounter:
    """It counts the forward and the backward pass with torch's formulas, on the meta device, and no recomputing."""

    def __init__(self, job: Job, family: Family, dtype: torch.dtype, device: torch.device) -> None:
        self.peak = peak_flops(device, dtype)
        self._job, self._family, self._dtype = job, family, dtype
        self._areas = {side: torch.Size(family.latent_shape(side, side)[1:]).numel() for side in job.data.resolutions}
        self._counted: dict[tuple[int, int | None], float] = {}
        self._by_tokens: dict[int, float] | None = None

    def is_new(self, inputs: Inputs) -> bool:
        if self._family.frame_multiple:
            return self._by_tokens is None
        return self._kind_of(inputs) not in self._counted

    def per_sample(self, inputs: Inputs) -> float:
        """An image's is that of the nearest resolution's square, by area. 0 for a family that cannot run on `meta`."""
        if self._family.frame_multiple:
            return self._of_a_clip(inputs["clean"].shape[2:].numel() // self._family.patch**2)
        side, tokens = kind = self._kind_of(inputs)
        if kind not in self._counted:
            found = traced(self._family, self._job, self._dtype, side, tokens)
            self._counted[kind] = found[1].flops / found[1].rows if found else 0
        return self._counted[kind] * inputs["clean"].shape[2:].numel() / self._areas[side]

    def _of_a_clip(self, tokens: int) -> float:
        """Attention makes it quadratic in the tokens, so three traces give every bucket's."""
        if self._by_tokens is None:
            family, self._by_tokens = self._family, {}
            side, longest = largest_bucket(family, self._job)
            for frames in (longest + more * family.frame_multiple for more in range(3)):
                if found := traced(family, self._job, self._dtype, side, frames=frames):
                    self._by_tokens[family.denoiser_tokens(side, side, frames)] = found[1].flops / found[1].rows
        return sum(
            flops * math.prod((tokens - other) / (own - other) for other in self._by_tokens if other != own)
            for own, flops in self._by_tokens.items()
        )

    def _kind_of(self, inputs: Inputs) -> tuple[int, int | None]:
        area, family = inputs["clean"].shape[2:].numel(), self._family
        side = min(self._areas, key=lambda side: abs(self._areas[side] - area))
        differs = family.caption_lengths and inputs["text"].shape[1] != family.caption_tokens
        return side, inputs["text"].shape[1] if differs else None


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> tuple[float, str]:
    """FLOPs a second, and whether that is `published` or `measured`."""
    cuda = device.type == "cuda"
    if cuda and dtype != torch.float32 and (published := published_peak(torch.cuda.get_device_name(device))):
        return published, "published"
    side, synchronize = (4096, torch.cuda.current_stream(device).synchronize) if cuda else (512, lambda: None)
    matrix = torch.linspace(-1, 1, side * side, device=device).view(side, side).to(dtype if cuda else torch.float32)
    seconds = []
    for _ in range(_TIMED_PRODUCTS):
        synchronize()
        began = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize()
        seconds.append(time.perf_counter() - began)
    return 2 * side**3 / min(seconds), "measured"


def published_peak(name: str) -> float | None:
    words = set(name.replace("-", " ").split())
    known = (1e12 * peak for model, peak in _PUBLISHED.items() if words.issuperset(model.split()))
    return None if words & _OTHER_CHIPS else next(known, None)
