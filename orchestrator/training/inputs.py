"""A micro-batch to the denoiser's inputs: what came from the cache or the pool, and the rest encoded here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from orchestrator.loading.encode import Encoder, missing
from orchestrator.loading.fields import all_fields
from orchestrator.loading.micro_steps import MicroBatch, MicroStep
from orchestrator.logs import log
from orchestrator.models.encoders import EncoderSpec
from orchestrator.models.family import Family
from orchestrator.models.types import Tensors
from orchestrator.schedule import BucketKey


def latent_shape(family: Family, bucket: BucketKey) -> tuple[int, ...]:
    return family.clip_shape(bucket.height, bucket.width, bucket.frames)


def stack(outputs: Mapping[int, Tensors], rows: int, device: torch.device | None = None) -> Tensors:
    """Some rows' outputs as one tensor for each name, with zeros in the other rows."""
    result = {}
    for name, example in next(iter(outputs.values())).items():
        zeros = torch.zeros_like(example, device=device) if len(outputs) < rows else example
        column = [outputs[row][name] if row in outputs else zeros for row in range(rows)]
        result[name] = torch.stack([one.to(device, non_blocking=True) for one in column])
    return result


def with_captions_cut(family: Family, outputs: Tensors) -> Tensors:
    """An encoder's stacked outputs, at one of the family's `caption_lengths`. The host reads the mask."""
    if not (family.caption_lengths and {"text", "mask"} <= outputs.keys()):
        return outputs
    used = outputs["mask"].any(0).tolist()
    length = min((one for one in family.caption_lengths if not any(used[one:])), default=len(used))
    return outputs | {name: outputs[name][:, :length].contiguous() for name in ("text", "mask")}


def known_inputs(family: Family, specs: Mapping[str, EncoderSpec], batch: MicroBatch) -> Tensors:
    """On the host: the entries that came with the batch, and the tokens for those that did not."""
    inputs: Tensors = {}
    for kind, entries in batch.entries.items():
        if rows := {row: specs[kind].unpack(one.data) for row, one in enumerate(entries) if one and one.data}:
            known = stack(rows, len(entries))
            # A caption that is still to be encoded may be the longest, so the `InputEncoder` cuts those batches.
            known = known if missing(entries) else with_captions_cut(family, known)
            inputs |= {f"{kind}.{name}": tensor for name, tensor in known.items()}
        if missing(entries):
            inputs |= specs[kind].tokenize(batch.captions)
    return inputs


def _with_floor(mask: Tensor | None, floor: Tensor, clean: Tensor) -> Tensor:
    """At the latents' size, also where no row has a mask, so that a bucket has one graph."""
    least = floor[:, None, None, None].expand(-1, 1, *clean.shape[-2:])
    return least.contiguous() if mask is None else torch.maximum(mask, least)


class InputEncoder:
    def __init__(self, encoder: Encoder, dtype: torch.dtype) -> None:
        """`dtype` is the denoiser's. Text gets it whatever encoded it, so that a bucket has one graph."""
        self.encoder, self._family, self._dtype = encoder, encoder.family, dtype
        self._warns_of_stills = self._family.first_frame == "required"

    @torch.no_grad()
    def __call__(self, micro_step: MicroStep) -> dict[str, Tensor]:
        batch, outputs, fields = micro_step.batch, dict[str, Tensor](), all_fields()
        # Held-out samples are still on the host, and so are any for which the device had no room.
        inputs = {name: one.to(self.encoder.device) for name, one in micro_step.inputs.items()}
        assert batch is not None
        self.encoder.tick()
        if self._warns_of_stills and micro_step.step and batch.bucket.frames == 1:
            self._warns_of_stills = False
            log.warning(
                "The data has stills. This model is given the first frame, which is all of a still, so they teach it "
                "little but copying. Leave them out, or train on them with a text-to-video model."
            )
        for kind, entries in batch.entries.items():
            known = {name.partition(".")[2]: one for name, one in inputs.items() if name.startswith(f"{kind}.")}
            if missing(entries):
                rows = {row: {name: one[row] for name, one in known.items()} for row in range(len(entries)) if known}
                known = stack(rows | self.encoder.rows(kind, batch, inputs), len(entries), self.encoder.device)
                known = with_captions_cut(self._family, known)
            outputs |= known
        encoded = outputs.pop("moments") if "moments" in outputs else fields["image"].to_input(inputs["image"])
        mask = {"loss_mask": outputs.pop("loss_mask")} if "loss_mask" in outputs else {}  # it stays in fp32
        result = mask | {name: one.to(self._dtype) if one.is_floating_point() else one for name, one in outputs.items()}
        for name, one in inputs.items():
            if name in fields:
                if fields[name].is_read_by(self._family) and name not in ("image", *self.encoder.encoded_images):
                    assert name not in result, f"the field {name} has the name of an encoder's output"
                    result[name] = fields[name].to_input(one)
            elif name.startswith("tokens."):
                result |= {name: one} if self._family.trains_clips else {}
            elif name.partition(".")[0] not in batch.entries:  # what the objective drew
                result[name] = one
        result["clean"] = self._family.latents(encoded, result.pop("latent_noise", None))
        if (floor := result.pop("mask_floor", None)) is not None:
            result["loss_mask"] = _with_floor(result.get("loss_mask"), floor, result["clean"])
        return result

    @contextmanager
    def all_on_device(self) -> Iterator[dict[str, nn.Module]]:
        """All encoders on the device, for sampling. Those that were not there leave again."""
        absent = [name for name in self._family.encoders if name not in self.encoder.on_device]
        try:
            yield {name: self.encoder.module(name) for name in self._family.encoders}
        finally:
            for name in absent:
                self.encoder.park(name)
