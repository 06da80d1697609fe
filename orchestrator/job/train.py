"""The settings of `train`. The docstrings under the fields become docs/job.md."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, model_validator

from orchestrator.job.values import (
    Auto,
    Beta,
    ClassOrObject,
    Count,
    Length,
    Natural,
    NonNegative,
    Positive,
    Samples,
    Section,
    Share,
    at_most,
    function_or,
    one_or_more,
    ordered,
)


class Train(Section):
    steps: Length | None = None
    """Optimiser steps. 1,000 when neither this nor `epochs` is set."""
    epochs: Length | None = None
    """Passes over the data, in place of `steps`."""
    batch_size: Samples = 8
    """Samples in an optimiser step, over all workers."""
    micro_batch_size: Auto | Samples = "auto"
    """Samples in one forward pass. `auto` is the largest divisor of `batch_size` up to 8. With clips it is that of the
    bucket with the most tokens, and `auto` is 1."""
    max_micro_batch_size: Samples = 8
    """With clips, [a bucket with fewer tokens](video.md#uneven-cost) has up to this many samples in one pass."""
    learning_rate: Positive = 1e-4
    """The peak learning rate."""
    text_encoder_learning_rate: Positive | tuple[Positive, Positive] | None = None
    """The peak rate of the text encoders that train, or one for each of two. Unset, it is `learning_rate`."""
    lr_schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts"] = "constant"
    """All but `constant` fall to `lr_floor` at the end of the run."""
    lr_cycles: Annotated[int, Field(ge=1, le=10**6)] = 1
    """How many times `cosine_with_restarts` falls from the peak, after the warm-up."""
    lr_floor: Beta = 0.0
    """The share of the peak rate to which a schedule falls."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises linearly."""
    optimizer: Literal["adamw", "adamw8bit", "adafactor", "prodigy"] = "adamw"
    """Prodigy finds its own rate, and wants a `learning_rate` of 1."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """The decay rates of AdamW and Prodigy."""
    epsilon: Positive = 1e-8
    """Their epsilon."""
    weight_decay: NonNegative = 0.01
    """Decoupled weight decay."""
    ema_decay: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Keep a moving average of the trained weights, such as 0.999. Validation and `model/` then use it."""
    timesteps: Literal["auto", "uniform", "logit_normal"] = "auto"
    """The distribution of noise levels. `auto` is `logit_normal` for a flow model, and otherwise `uniform`."""
    logit_mean: float = 0.0
    """Of the logit-normal distribution. Higher is noisier."""
    logit_std: Positive = 1.0
    """Of the logit-normal distribution."""
    timestep_range: Annotated[tuple[Share, Share], AfterValidator(ordered)] = (0.0, 1.0)
    """Train only on these noise levels, from 0 for none to 1 for pure noise."""
    timestep_shift: Auto | Positive = "auto"
    """Moves a flow's levels towards noise; 1 is none. `auto` is what the pipeline samples each bucket's size with,
    but 3 for FLUX.2 klein and Z-Image."""
    loss: Annotated[str, function_or("mse", "huber"), PlainSerializer(str)] = "mse"
    """`mse`, `huber`, or [your function](own-code.md#a-loss), such as `mine.py:loss`."""
    huber_delta: Positive = 0.1
    """The error at which `huber` turns from quadratic to linear."""
    min_snr_gamma: Positive | None = None
    """Weight a diffusion model's loss by its signal-to-noise ratio, capped at this. 5 is usual."""
    noise_offset: NonNegative = 0
    """The deviation of a random constant that is added to each channel's noise. 0.05 is usual."""
    max_grad_norm: NonNegative = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 on a GPU that has it, fp16 on an older one, and fp32 on CPU or for a model that overflows in
    fp16. Trained weights stay fp32."""
    gradient_checkpointing: Auto | bool | Share = "auto"
    """Recompute activations in the backward pass, to save memory: in all blocks, or in a share of them such as 0.5.
    `auto` is as few as the GPU needs."""
    shard: bool = False
    """Split the denoiser, its gradients and the optimiser over the workers, with FSDP2."""
    cuda_graphs: bool = True
    """On CUDA, replay each bucket's forward and backward pass as a graph."""
    compile: Auto | bool = "auto"
    """Compile the model's blocks, in channels-last layout. `auto` does so on CUDA, where the rest of the run repays
    it."""
    attention_backend: Literal["auto", "default"] = "auto"
    """`auto` times torch's attention kernels on CUDA, and takes the fastest. `default` leaves the choice to torch."""
    overlap: Auto | bool = "auto"
    """Exchange gradients during the step's last backward pass. `auto` tries it where the exchange is slow, and keeps
    the faster way."""
    pin_memory: bool = True
    """On CUDA, copy batches to the GPU from pinned memory, beside the step before."""
    distributed_backend: Literal["auto", "gloo"] = "auto"
    """`auto` is NCCL where each worker has a whole GPU, and otherwise Gloo, which goes through the host's memory."""
    compress_gradients: Literal["none", "bf16"] = "none"
    """`bf16` halves the exchange. The weights then depend a little on the number of workers."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the order, crops, flips, noise, timesteps and initial weights."""
    checkpoint_every: Count = 500
    """Steps between checkpoints."""
    checkpoint_minutes: Auto | Positive = 15.0
    """Minutes after which a checkpoint is taken, whatever the step. Unless it is given, a new run takes `auto`, which
    follows a checkpoint's measured cost, and an earlier run keeps its own value."""
    max_minutes: Positive | None = None
    """Stop with a checkpoint once the command has run this long. The same command carries on."""
    timeout_minutes: Annotated[float, Field(gt=0, le=10**6)] = 20
    """How long, beyond `data.outage_seconds`, workers wait in a step for one that hangs. They then save and restart."""
    keep_checkpoints: Count = 3
    """Older checkpoints than this many are deleted."""
    snapshot_every: Count | None = None
    """Steps between snapshots: copies of the trained weights, in `snapshots/`, that are never deleted."""
    callbacks: Annotated[list[ClassOrObject], BeforeValidator(one_or_more), at_most(100, "callbacks")] = []
    """[Your classes](own-code.md#callbacks), such as `[mine.py:Watcher]`, which are told of steps, validations and
    checkpoints."""
    log_samples: bool = False
    """Add each step's sample ids to metrics.jsonl."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give train.steps or train.epochs, not both")
        if self.batch_size % self.micro:
            raise ValueError(
                f"train.batch_size ({self.batch_size}) must be a multiple of train.micro_batch_size ({self.micro})"
            )
        return self

    @property
    def micro(self) -> int:
        """`micro_batch_size` as a number."""
        return self.largest_micro(8) if self.micro_batch_size == "auto" else self.micro_batch_size

    def largest_micro(self, limit: int) -> int:
        """The largest divisor of `batch_size` up to the limit, or 0."""
        return next((size for size in range(limit, 0, -1) if self.batch_size % size == 0), 0)

    @property
    def micro_batches(self) -> int:
        """Micro-batches in a step, which is also the most workers that a step can keep busy."""
        return self.batch_size // self.micro
