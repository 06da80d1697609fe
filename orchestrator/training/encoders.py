"""A micro-batch to the denoiser's inputs: what came from the cache or the pool, and the rest encoded here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from orchestrator.loading.encode import Encoder, Row, missing, to_floats
from orchestrator.loading.micro_steps import MicroStep


def stacked(rows: Mapping[int, Row], slots: int, device: torch.device | None = None) -> Row:
    """Rows as one tensor for each name, with zeros in the other rows."""
    result = {}
    for name, example in next(iter(rows.values())).items():
        zeros = torch.zeros_like(example, device=device) if len(rows) < slots else example
        column = [rows[slot][name] if slot in rows else zeros for slot in range(slots)]
        result[name] = torch.stack([one.to(device, non_blocking=True) for one in column])
    return result


class Encoders:
    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        """`dtype` is the denoiser's. Text gets it whatever encoded it, so that a bucket has one graph."""
        self.encoder, self._family, self._dtype = encoder, encoder.family, dtype

    @torch.no_grad()
    def __call__(self, micro_step: MicroStep) -> dict[str, Tensor]:
        batch, inputs, outputs = micro_step.batch, micro_step.inputs, dict[str, Tensor]()
        assert batch is not None
        self.encoder.tick()
        for kind, entries in batch.entries.items():
            known = {name.partition(".")[2]: one for name, one in inputs.items() if name.startswith(f"{kind}.")}
            if missing(entries):
                rows = {slot: {name: one[slot] for name, one in known.items()} for slot in range(len(entries)) if known}
                known = stacked(rows | self.encoder.rows(kind, batch, inputs), len(entries), self.encoder.device)
            outputs |= known
        encoded = outputs.pop("moments") if "moments" in outputs else to_floats(inputs["image"])
        result = {name: one.to(self._dtype) if one.is_floating_point() else one for name, one in outputs.items()}
        result["clean"] = self._family.latents(encoded, inputs.get("latent_noise"))
        if self._family.control == "pixels":
            result["control"] = inputs["control"].permute(0, 3, 1, 2).contiguous() / 255
        passed = ("weights", "noise", "quantiles", "frames", *["tokens."] * self._family.trains_clips)
        return result | {name: one for name, one in inputs.items() if name.startswith(passed)}

    @contextmanager
    def borrowed(self) -> Iterator[dict[str, nn.Module]]:
        """All encoders on the device, for sampling. Those that were not there leave again."""
        visitors = [name for name in self._family.encoders if name not in self.encoder.on_device]
        try:
            yield {name: self.encoder.module(name) for name in self._family.encoders}
        finally:
            for name in visitors:
                self.encoder.park(name)
