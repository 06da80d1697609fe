"""`Stream.latents`: the image stream with a family's frozen encoders and the cache."""

import atexit
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

from orchestrator.api.stream import ImageStream
from orchestrator.api.stream_session import to_logger
from orchestrator.cache import policy
from orchestrator.driver.resolve import DEFAULT_STEPS
from orchestrator.errors import JobError
from orchestrator.job import Job
from orchestrator.job.files import changed
from orchestrator.loading.config import StreamConfig
from orchestrator.loading.encode import Encoder
from orchestrator.loading.micro_steps import MicroBatch, MicroStep
from orchestrator.logs import shown_by
from orchestrator.models import memory
from orchestrator.models.types import Tensors
from orchestrator.seeding import seed_for
from orchestrator.text import first_line
from orchestrator.training.inputs import InputEncoder, known_inputs, latent_shape
from orchestrator.training.transfer import on_host


def job_of(
    model: str | os.PathLike[str] | Mapping[str, object] | Job,
    path: str | os.PathLike[str] | Sequence[object] | None,
    data: Mapping[str, object],
    train: Mapping[str, object],
    cache: bool | str | os.PathLike[str] | Mapping[str, object] | None,
    resources: Mapping[str, object],
) -> Job:
    """The arguments of `Stream.latents` as the settings of the same names. None is an argument that was not given."""
    if train["epochs"] is not None and train["steps"] is not None:
        raise JobError("Give epochs or steps, not both.")
    if not (cache is None or isinstance(cache, Mapping)):
        cache = {"enabled": cache} if isinstance(cache, bool) else {"enabled": True, "path": cache}
    sections = {"data": {"path": path}, "train": train, "resources": resources}
    changes = {f"{name}.{key}": one for name, own in sections.items() for key, one in own.items() if one is not None}
    changes |= {
        f"{name}.{key}": one for name, own in (("data", data), ("cache", cache or {})) for key, one in own.items()
    }
    if isinstance(model, Job):
        return model.replace(changes | {"resources.workers": "auto"})
    if path is None:
        raise JobError("Stream.latents needs the data's path after the model, or a Job in place of both.")
    # A loop that makes a stream for each epoch still wants its entries kept.
    cached = {} if changes.get("cache.enabled") is False else {"write": "always"}
    defaults = {"model": model if isinstance(model, Mapping) else {"path": model}, "cache": cached}
    return Job(**changed(defaults | {"train": {"epochs": 1}}, changes))


class _SessionEncoder(Encoder):
    def close(self) -> None:
        """Write its entries, and free the weights, which its thread would keep for the life of the process."""
        try:
            self.flush()
        finally:
            if self.cache:
                self.cache.writer.flush()
            self.cache = None
            for held in (self._modules, self._offloads, self._idle):
                held.clear()


class LatentStream(ImageStream):
    def __init__(
        self, job: Job, device: str | int | torch.device | None, dtype: torch.dtype | None, steps_of_job: bool
    ) -> None:
        """With `steps_of_job`, the length is the job's, whose step is several batches."""
        self._dtype = torch.float32 if dtype is None else dtype
        if not (isinstance(self._dtype, torch.dtype) and self._dtype.is_floating_point):
            raise JobError(f"dtype is {dtype!r}. Give one of torch's floating types, such as torch.bfloat16.")
        self._device, self._steps_of_job = _checked(device), steps_of_job
        if job.train.steps is None and job.train.epochs is None:
            job = job.replace({"train.steps": DEFAULT_STEPS})
        super().__init__(job)
        assert self._config.family is not None
        self._family = self._config.family
        self._config = replace(self._config, precisions=policy.precisions(job, self._device.type == "cuda"))
        self._identity |= {"multiple": self._family.multiple, "holdout": job.validation.holdout}

    def _config_for(self, ranks: int) -> StreamConfig:
        config, job = super()._config_for(ranks), self._job
        if steps := job.train.steps:
            steps = -(-steps * job.train.micro_batches // ranks) if self._steps_of_job else steps
            sizes = {"train.batch_size": job.train.micro * ranks, "train.micro_batch_size": job.train.micro}
            job = job.replace(sizes | {"train.steps": steps})
        with shown_by(to_logger):
            cache = policy.choose(job, self._family, config.listing, config.precisions)
        return replace(config, cache=cache, settings=replace(config.settings, steps=steps))

    def _open(self) -> None:
        super()._open()
        session, device = self._session, self._device
        assert session is not None
        if device.type == "cuda" and device.index is None:  # only now, since a rank may choose its GPU late
            device = torch.device("cuda", torch.cuda.current_device())
        encoder = _SessionEncoder(self._family, self._config.precisions, device, session.actors.cache())
        self._inputs = InputEncoder(encoder, self._dtype)
        session.before_closing(encoder.close)
        # Ray's own handler would run before that of `weakref.finalize`, and the last entries would be lost.
        atexit.register(self._finalizer)
        session.before_closing(partial(atexit.unregister, self._finalizer))

    def _finish(self) -> None:
        self._inputs.encoder.flush()
        super()._finish()

    def _unpack(self, batch: MicroBatch, micro_step: MicroStep) -> object:
        encoder, rows = self._inputs.encoder, [row for row, name in enumerate(batch.ids) if name is not None]
        # The loop's autocast would change what is cached, and loading an encoder would move its generator.
        with torch.autocast(encoder.device.type, enabled=False), torch.random.fork_rng([]), shown_by(to_logger):
            encode = partial(self._inputs, MicroStep(batch=batch, inputs=self._on_host(batch, micro_step)))
            tensors = memory.retrying(encode, encoder.offload_for_lack_of_memory)
        if encoder.error:
            raise encoder.error
        encoded = encoder.encoded + batch.encoded if batch is micro_step.batch else encoder.encoded
        self.encoded["images"] += encoded["latents"]
        self.encoded["captions"] += encoded["text"]
        encoder.encoded.clear()

        if len(rows) < len(batch.ids):
            tensors = {name: one[rows] for name, one in tensors.items()}
        tensors["latents"], weight = tensors.pop("clean"), tensors.pop("weights") * self.weight
        frames = tensors.pop("frames", None)
        tensors = {name: one.to(self._dtype) if one.is_floating_point() else one for name, one in tensors.items()}
        if frames is not None:  # in fp32, as half precision would round the sizes
            target = frames.new_tensor([batch.bucket.height, batch.bucket.width]).expand(len(frames), 2)
            tensors["time_ids"] = torch.cat([frames, target], dim=1).float()
        captions, ids = ([column[row] for row in rows] for column in (batch.captions, batch.ids))
        return tensors | {"caption": captions, "id": ids, "weight": weight}

    def _on_host(self, batch: MicroBatch, micro_step: MicroStep) -> Tensors:
        """The fields, the cached entries, the tokens of captions that missed, and the draw from the VAE."""
        family, inputs = self._family, on_host(batch.arrays)
        inputs |= known_inputs(family, self._inputs.encoder.specs, batch)
        if family.draws_latents:
            # By the batch's place in its epoch, which unlike its step is the same for any number of ranks.
            step, at = micro_step.step, micro_step.position
            place = (*step.windows[at], step.positions[at]) if step and at < len(step.positions) else ()
            generator = torch.Generator().manual_seed(seed_for(self._job.train.seed, "latents", *place))
            shape = (len(batch.ids), *latent_shape(family, batch.bucket))
            inputs["latent_noise"] = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return inputs


def _checked(device: str | int | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise JobError(f"device is {device!r}: {first_line(error)}. Give 'cpu' or 'cuda', for instance.") from None
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise JobError(f"device is {chosen}, but torch sees {torch.cuda.device_count()} GPUs. Give another, or 'cpu'.")
    return chosen
