"""What a job's step needs of a GPU and its host, under each setting that trades speed for memory."""

import bisect
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from orchestrator.job import Job
from orchestrator.models import blocks, offload
from orchestrator.models.family import Family
from orchestrator.models.method import method_of
from orchestrator.models.quantize import quantized_layers
from orchestrator.models.trainable import TrainableModel, blocks_of, trainable_parameters
from orchestrator.planning import empty
from orchestrator.planning.encoders import EncoderBytes, bytes_of
from orchestrator.planning.settings import GB, MemorySettings, usable
from orchestrator.planning.trace import Trace

_PROCESS_BYTES = 3 * GB  # a worker's libraries, and its batches on their way
_STORED_BYTES = {"fp8": 1, "int8": 1, "nf4": 0.5 + 1 / 64}  # of a weight
_STATE_BYTES = {"adamw": 8, "adamw8bit": 2, "adafactor": 0, "prodigy": 16}
# A GPU that is only used to rank settings, between an RTX 4090 and an H100.
_FLOPS, _KERNEL_SECONDS, _MEMORY_RATE, _LINK_RATE = 200e12, 2.5e-6, 1e12, 20e9


class GpuBytes(NamedTuple):
    weights: float
    optimizer: float
    """Its state, the gradients and any average."""
    activations: float
    """What the forward pass saves for the backward pass."""
    workspace: float
    """What the pass has beyond those at its peak."""
    encoders: float
    """What the encoders add to the peak."""

    @property
    def total(self) -> float:
        return sum(self)


class MemoryModel:
    """The methods take the job again, which may differ in its micro-batch, quantising, optimiser and sharding."""

    def __init__(
        self, job: Job, model: TrainableModel, trace: Trace, dtype: torch.dtype, encoders: EncoderBytes, workers: int
    ) -> None:
        self.job, self.family, self.trace, self.workers = job, model.family, trace, workers
        self._model, self._dtype, self._encoders = model, dtype, encoders
        self._recomputable = blocks.checkpointable(self._model)
        self._frozen = [one for one in blocks.blocks_in_all(model.denoisers) if offload.weights_of(one)]
        self._trained = sum(one.numel() for one in trainable_parameters(self._model).values())
        self._unquantised = bytes_of(self._model)
        self._activations = functools.cache(
            lambda share, *sizes: self.trace.activations(self._recomputes(share), *sizes)
        )
        self._by_quantising: dict[str, tuple[list[float], list[int], float]] = {}

    @staticmethod
    def of(job: Job, family: Family, dtype: torch.dtype, encoders: torch.dtype, workers: int) -> "MemoryModel | None":
        """None for a family that cannot run on the meta device."""
        side, frames = empty.largest_bucket(family, job)
        found = empty.traced(family, job, dtype, side, frames=frames)
        sizes = found and empty.attempt(lambda: EncoderBytes.of(family, max(job.data.resolutions), encoders))
        return MemoryModel(job, *found, dtype, sizes, workers) if found and sizes else None

    def describe(self, settings: MemorySettings) -> str:
        recomputed = sum(map(self._recomputes(settings.checkpointing), self._recomputable))
        encoders = ", and the encoders offloaded" if settings.encoders_offloaded else ""
        return f"{recomputed} of {self.blocks} blocks recomputed and {settings.offloaded} offloaded{encoders}"

    @property
    def blocks(self) -> int:
        return len(self._recomputable)

    def offloadable(self, job: Job) -> int:
        frozen = method_of(self.family, job.model).freezes_base and not job.train.shard
        return len(self._frozen) if frozen and self.trace.offloadable else 0

    def gpu(self, job: Job, settings: MemorySettings, room: float = float("inf")) -> GpuBytes:
        """Where a sample grid's image would not be decoded whole within `room`, it is decoded in tiles."""
        train, (sizes, quantised, spared) = job.train, self._quantised(job)
        away = [sizes[number] for number in offload.chosen(len(sizes), settings.offloaded)]
        slots = sum(max(away[slot :: offload.SLOTS], default=0) for slot in range(offload.SLOTS))
        weights = self._unquantised - spared - sum(away) + slots
        optimizer = float(self._trained * (4 + _STATE_BYTES[train.optimizer] + 4 * bool(train.ema_decay)))
        sharded = train.shard and self.workers > 1
        saved, peak = self._activations(settings.checkpointing, train.micro, not sharded)
        peak += 2 * max(quantised, default=0) * self._dtype.itemsize  # a layer's upcast weight, then the scaled one
        if sharded:
            weights, optimizer = weights / self.workers, optimizer / self.workers
            peak += self._gathered()
        weights += self.trace.loss_bytes
        encoding = self._encoding(job, settings, peak, room - weights - optimizer)
        return GpuBytes(weights, optimizer, saved, peak - saved, encoding - peak)

    def host(self, job: Job, settings: MemorySettings) -> float:
        """Of one worker."""
        gpu, encoders = self.gpu(job, settings), self._encoders
        loading = self._unquantised / (self.workers if job.train.shard else 1)
        loading -= self._quantised(job)[2] * (1 - 1 / len(self.family.denoisers))  # each expert before the next loads
        loading *= 2 if self.family.control else 1  # a ControlNet is copied from a base in fp32
        training = self._offloaded(job, settings) + gpu.optimizer  # which is as large as a checkpoint
        training += self._untrained(job)[0]
        return _PROCESS_BYTES + max(loading, training + encoders.text + encoders.vae)

    def pinned(self, job: Job, settings: MemorySettings) -> float:
        """Of the host's memory, which cannot be a mapped file."""
        loads_encoders = job.resources.encoders == "trainer" or job.validation.prompts
        return self._offloaded(job, settings) + self._encoders.text * bool(
            settings.encoders_offloaded and loads_encoders
        )

    def _offloaded(self, job: Job, settings: MemorySettings) -> float:
        sizes = self._quantised(job)[0]
        return sum(sizes[number] for number in offload.chosen(len(sizes), settings.offloaded))

    def _untrained(self, job: Job) -> tuple[float, float]:
        """What an expert that does not train takes of the host and of the GPU, while samples are drawn."""
        if not (self._model.untrained_experts and job.validation.prompts and job.validation.images):
            return 0, 0
        whole, *each = (
            self._dtype.itemsize * sum(one.numel() for one in module.parameters())
            for module in (self._model.denoiser, *self._recomputable)
        )
        return whole, whole - sum(each[offload.SLOTS :])

    def seconds(self, job: Job, settings: MemorySettings) -> float:
        """Of a sample's pass on a nominal GPU, from a warm cache."""
        rows, recomputes = job.train.micro, self._recomputes(settings.checkpointing)
        again = [one for one in self.trace.segments if one.saved and one.block is not None and recomputes(one.block)]
        flops = (self.trace.flops + sum(one.forward_flops for one in again)) * rows / self.trace.rows
        kernels = self.trace.kernels + sum(one.forward_kernels for one in again)
        denoisers = len(self.family.denoisers)  # of which a pass runs one
        upcasts = (2 + settings.checkpointing) * sum(self._quantised(job)[1]) * 2 * self._dtype.itemsize / denoisers
        computing = flops / _FLOPS + kernels * _KERNEL_SECONDS + upcasts / _MEMORY_RATE
        forward = sum(one.forward_flops for one in self.trace.segments) * rows / self.trace.rows / _FLOPS
        copying = self._offloaded(job, settings) / denoisers / _LINK_RATE
        return (max(forward, copying) + max(computing - forward, copying)) / rows

    def fit(self, job: Job, card: float, caches: bool | None = None) -> MemorySettings:
        """For each `auto`, the least that fits the card, or else the most. Recomputing comes before offloading.

        Where the run `caches` its captions, offloaded encoders slow only its first epoch, so they go before either.
        """
        given, room = MemorySettings.given(job.train, job.model), usable(card)
        given = replace(given, offloaded=min(given.offloaded, self.offloadable(job)))

        def fits(settings: MemorySettings) -> bool:
            return self.gpu(job, settings, room).total <= room

        def least(most: int, with_count: Callable[[int], MemorySettings]) -> MemorySettings:
            if fits(with_count(0)):  # the first few offloaded blocks spare nothing, for their slots
                return with_count(0)
            return with_count(bisect.bisect(range(most), False, key=lambda count: fits(with_count(count))))

        def recomputing(settings: MemorySettings) -> MemorySettings:
            if job.train.gradient_checkpointing != "auto" or not self.blocks:
                return settings
            return least(self.blocks, lambda count: replace(settings, checkpointing=count / self.blocks))

        if not (job.cache.enabled if caches is None else caches) and fits(resident := recomputing(given)):
            return resident
        settings = recomputing(replace(given, encoders_offloaded=bool(self._encoders.vae)))
        if job.model.offload == "auto":
            settings = recomputing(least(self.offloadable(job), lambda count: replace(settings, offloaded=count)))
        return resident if fits(resident := replace(settings, encoders_offloaded=False)) else settings

    def _recomputes(self, share: float) -> Callable[[nn.Module], bool]:
        return blocks.recomputes(self._recomputable, share)

    def _quantised(self, job: Job) -> tuple[list[float], list[int], float]:
        """The bytes that offloading moves of each block, each quantised layer's weights, and the bytes so spared."""
        if (kind := job.model.quantize) not in self._by_quantising:
            layers = [one for own in self._model.denoisers for one in quantized_layers(own, self.family, job.model)]
            stored = {layer.weight: layer.weight.numel() * _STORED_BYTES[kind] for layer in layers}
            sizes = [sum(stored.get(one, one.nbytes) for one in offload.weights_of(block)) for block in self._frozen]
            spared = sum(weight.nbytes - size for weight, size in stored.items())
            self._by_quantising[kind] = sizes, [weight.numel() for weight in stored], spared
        return self._by_quantising[kind]

    def _gathered(self) -> float:
        """Under FSDP2: the block in use and the next, and one's gradient before it is scattered."""
        largest = max(blocks_of(self._model.denoiser) or [self._model.denoiser], key=bytes_of)
        return sum(one.numel() * (2 * self._dtype.itemsize + 4 * one.requires_grad) for one in largest.parameters())

    def _encoding(self, job: Job, settings: MemorySettings, step: float, room: float) -> float:
        """The peak of the step's pass, of encoding and of sampling, which follow each other."""
        sizes, draws = self._encoders, bool(job.validation.prompts and job.validation.images)
        if job.resources.encoders != "trainer" and not draws:
            return step
        images = sizes.of_images(job.train.micro, not settings.encoders_offloaded)
        if settings.encoders_offloaded:  # and then the VAE takes one image at a time
            held, working = sizes.vae, max(images, sizes.slots + job.train.micro * sizes.per_caption)
        else:
            held, working = sizes.vae + sizes.text, max(images, job.train.micro * sizes.per_caption)
        side = max(job.data.resolutions)  # at which the decoding was traced
        decoding = self._untrained(job)[1] + max(
            (sizes.decoding + sizes.per_frame * one.get("frames", self.family.longest_clip))
            * (one.get("width", side) * one.get("height", side) / side**2)
            for one in job.validation.pictures
        )
        decoding = decoding if draws and held + decoding <= room else 0
        return held + max(step, working, decoding)
