"""Every family and method under the capture audit, and the audit itself against planted errors."""

import functools
import itertools
import json
import random
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from orchestrator import registry
from orchestrator.driver import prepare
from orchestrator.job import Job
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.models import catalog, trainable
from orchestrator.schedule import Cursor
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.speedups import capture_tracer as capture
from orchestrator.training.transfer import Transfer
from testing import models
from testing.capture import CPU, GENERATOR_STATE, META, audit, meta_train_step
from testing.helpers import picture, write
from testing.pipelines import FAMILIES, job_of
from testing.video_pipelines import write_clips

MODELS = {
    "DDPM": ["ddpm"],
    "Stable Diffusion": ["sd"],
    "SDXL": ["sdxl"],
    "PixArt": ["pixart-alpha", "pixart-sigma"],
    "Stable Diffusion 3": ["sd3"],
    "FLUX.1": ["flux"],
    "FLUX.2 klein": ["flux2-klein"],
    "Qwen-Image": ["qwen-image"],
    "Z-Image": ["z-image"],
    "Sana": ["sana"],
    "Krea 2": ["krea2"],
    "Qwen-Image 2.1": ["qwen-image21"],
    "FLUX.3 klein": ["flux3-klein"],
    "Chroma": ["chroma"],
    "ERNIE-Image": ["ernie-image"],
}
# These are audited with their references, in test_edit_families.py.
MODELS |= dict.fromkeys(("FLUX.1 Kontext", "FLUX.2 dev", "Qwen-Image-Edit", "Qwen-Image-Edit Plus"), ())
MODELS |= dict.fromkeys(("Wan", "Wan 2.2 A14B"), ())  # and these on clips, at the end of this file
METHODS = {
    "lora": ("model.method=lora",),
    "full": ("model.method=full",),
    "controlnet": ("model.method=controlnet", "data.conditioning=gray"),
    "text_encoder": ("model.method=lora", "model.lora.text_encoder=true"),
}
CHECKPOINTING = "train.gradient_checkpointing=true"
CASES = [
    pytest.param(family, name, method, id=f"{name}-{method}")
    for family in map(registry.load, registry.FAMILIES)
    for name in MODELS.get(family.title, ())
    for method in METHODS
    if {"controlnet": family.control_kind, "text_encoder": family.clip_parts}.get(method, True)
]
# The other families are audited on two of the four: LoRA with checkpointing, and in full without.
CASES = [
    pytest.param(*case.values, more, id=f"{case.id}-{'checkpointing' if more else 'plain'}")
    for case in CASES
    for more in ((), (CHECKPOINTING,))
    if case.values[1] in ("ddpm", *FAMILIES) or bool(more) == (case.values[2] == "lora")
]


@pytest.fixture(scope="module")
def model_of(tiny, tmp_path_factory):
    ddpm = models.ddpm(tmp_path_factory.mktemp("ddpm"))  # the shared one has dropout
    return lambda name: ddpm if name == "ddpm" else tiny(name)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A function from a model and overrides to a `TrainStep` on meta, the job's `train`, and its first two steps."""
    catalog.quiet_libraries()
    data = tmp_path_factory.mktemp("wide")
    for number in range(4):
        write(data / f"{number}.png", picture(number, (96, 24)))
        write(data / f"{number}.txt", "fox " * (number + 1))

    @functools.cache
    def steps_of(model, *overrides):
        job = job_of(model, data, tmp_path_factory.mktemp("run"), "train.batch_size=2", "train.steps=2", *overrides)
        config = prepare.prepare(job, prepare.output_of(job, False))
        encoders = InputEncoder(Encoder(config.family, ["fp32"], CPU, None), torch.float32)
        with closing(
            DevicePrefetcher(local_stream(config.stream, Cursor()), config.family, job.train, Transfer(CPU))
        ) as prefetcher:
            return config, [(micro_step, encoders(micro_step)) for micro_step in prefetcher if micro_step.batch]

    def prepared(model, *overrides):
        # These leave the inputs as they are, so the cases share them.
        later = [one for one in overrides if one in (CHECKPOINTING, *METHODS["lora"], *METHODS["full"])]
        config, steps = steps_of(model, *(one for one in overrides if one not in later))
        job = Job.from_dict(config.job.to_dict(), later)
        train_step = meta_train_step(trainable.load(config.family, job.model, torch.float32, 0), job.train)
        return train_step, job.train, steps

    return prepared


def test_no_family_or_method_is_left_out():
    assert set(MODELS) == {family.title for family in map(registry.load, registry.FAMILIES)}
    assert set(METHODS) - {"text_encoder"} == set(registry.METHODS)


@pytest.mark.parametrize(("family", "name", "method", "more"), CASES)
def test_a_step_can_be_captured(prepared, model_of, family, name, method, more):
    train_step, train, steps = prepared(model_of(name), *METHODS[method], *more)
    height, width = steps[0][1]["clean"].shape[2:]
    assert type(train_step.model.family) is family and (height < width or family.max_aspect == 1)
    assert any("lora_" in name for name in train_step.parameters) == (method in ("lora", "text_encoder"))
    assert train_step.model.denoiser.is_gradient_checkpointing == bool(more)
    assert audit(train_step, train, steps) == [] and train_step._eager_reason is None


OPTIONS = [
    ("ddpm", "train.min_snr_gamma=5", "train.timesteps=logit_normal", "train.ema_decay=0.99", "train.precision=fp16"),
    ("ddpm", "train.min_snr_gamma=5", "model.prediction=v_prediction"),
    ("ddpm", "train.min_snr_gamma=5", "model.prediction=sample"),
    ("flux", "train.timesteps=uniform", "train.timestep_shift=2", "model.lora.dropout=0.1"),
    ("flux", "train.timestep_range=[0.2,0.9]"),
    (
        "sdxl",
        *METHODS["text_encoder"],
        "model.caption_tokens=150",
        "train.text_encoder_learning_rate=[1e-5,2e-5]",
        "model.zero_terminal_snr=true",
        "model.prediction=v_prediction",
        "train.timestep_range=[0.2,0.9]",
    ),
    ("flux", "model.quantize=nf4", CHECKPOINTING),
    ("flux", "model.quantize=fp8"),
    ("z-image", "model.quantize=fp8", "model.fp8_matmul=true", CHECKPOINTING),
    ("pixart-sigma", "data.max_aspect=1"),  # at its own size, it reads the stored position embedding
    ("sd", "data.resolution=18", "data.max_aspect=1"),  # latents of an odd size are upsampled to a given size
]


@pytest.mark.parametrize("case", OPTIONS, ids=" ".join)
def test_a_step_can_be_captured_with_other_options(prepared, model_of, case):
    train_step, train, steps = prepared(model_of(case[0]), *case[1:])
    assert audit(train_step, train, steps) == [] and train_step._eager_reason is None


def test_int8_runs_eagerly_for_a_reason_that_only_autocast_shows(prepared, model_of):
    """Above a threshold of 0 it also picks out columns by their values, which the meta device cannot run at all."""
    assert "int8" in prepared(model_of("flux"), "model.quantize=int8")[0]._eager_reason
    train_step, train, steps = prepared(
        model_of("flux"), "model.quantize=int8", "model.int8_threshold=0", CHECKPOINTING
    )
    assert audit(train_step, train, steps) == [] and "int8" in train_step._eager_reason


def test_checkpointing_with_dropout_cannot_be_captured_as_the_step_says(prepared, model_of):
    train_step, train, steps = prepared(model_of("flux"), "model.lora.dropout=0.1", CHECKPOINTING)
    assert "dropout" in train_step._eager_reason
    assert {finding.kind for finding in audit(train_step, train, steps)} == {GENERATOR_STATE}


# Settings of published models that the tiny ones lack, and that take other paths.
PUBLISHED = {
    "google-ddpm": ("ddpm", "unet", {"downsample_padding": 0, "attention_head_dim": None, "flip_sin_to_cos": False}),
    "sd2": ("sd", "unet", {"use_linear_projection": True, "upcast_attention": True}),
    "openai-clip": ("flux", "text_encoder", {"eos_token_id": 2}),
    # transformers reads the mask on the host, unless a stream is capturing.
    "masked-clip": ("sd", "text_encoder", {"use_attention_mask": True}),
    "sd3-medium": ("sd3", "transformer", {"qk_norm": None, "dual_attention_layers": []}),
    "flux-schnell": ("flux", "transformer", {"guidance_embeds": False}),
    "qwen-image-edit": ("qwen-image", "transformer", {"zero_cond_t": True}),
    "sana-1.5": ("sana", "transformer", {"qk_norm": "rms_norm_across_heads"}),
    "sana-2k": ("sana", "transformer", {"interpolation_scale": 1.0}),
}


@pytest.mark.parametrize(("name", "part", "settings"), PUBLISHED.values(), ids=PUBLISHED)
def test_a_step_can_be_captured_with_other_configs(prepared, model_of, tmp_path, name, part, settings):
    model = shutil.copytree(model_of(name), tmp_path / "model")
    config = model / part / "config.json"
    write(config, json.dumps(json.loads(config.read_text()) | settings))
    overrides = METHODS["text_encoder"] if part == "text_encoder" else ("model.from_scratch=true",)
    assert audit(*prepared(model, *overrides)) == []


@pytest.fixture(scope="module")
def planted(prepared, tmp_path_factory):
    """A function that audits a step whose prediction goes through `error(prediction, train_step)`."""
    model = models.one_block(tmp_path_factory.mktemp("one_block"))

    def planted(error):
        train_step, train, steps = prepared(model, "train.warmup_steps=10")
        train_step.model.register_forward_hook(lambda module, args, prediction: error(prediction, train_step))
        return audit(train_step, train, steps)

    return planted


def assign(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def in_backward(tensor, hook):
    tensor.register_hook(hook)
    return tensor


def rate(train_step):
    """It changes in the update, and not between the rehearsal and the first trace."""
    return train_step.optimizer.param_groups[0]["lr"]


TABLE, COUNT = torch.ones(16), itertools.count()
PLANTED = {
    capture.SYNCHRONISATION: {
        "item": ("_local_scalar_dense", lambda x, _: x * x.sum().item()),
        "bool": ("_local_scalar_dense", lambda x, _: x if x.isfinite().all() else -x),
        "tolist": ("_to_copy", lambda x, _: x * x.flatten().tolist()[0]),
        "cpu": ("_to_copy", lambda x, _: (x.detach().cpu(), x)[1]),
        "copy to host": ("copy_", lambda x, _: (torch.empty(x.shape).copy_(x.detach()), x)[1]),
        "nonzero": ("nonzero", lambda x, _: x * len(x.nonzero())),
        "mask": ("index", lambda x, _: x + x[x > 0].sum()),
        "assignment by mask": ("index_put", lambda x, _: assign(x, x > 0, x.detach().mean())),
        "fill with a tensor": ("masked_fill", lambda x, _: x.masked_fill(x > 0, x.detach().mean())),
        "repeats": ("repeat_interleave", lambda x, _: x.repeat_interleave(x.new_ones(2).long(), 0)),
        "synchronize": ("synchronize", lambda x, _: torch.cuda.synchronize() or x),
        "in backward": ("_local_scalar_dense", lambda x, _: in_backward(x, lambda grad: grad / grad.norm().item())),
    },
    capture.HOST_TENSOR: {
        "tensor": ("tensor", lambda x, _: x * torch.tensor(2.0, device=x.device)),
        "as_tensor": ("as_tensor", lambda x, _: x * torch.as_tensor([2.0], device=x.device)),
        "array": ("lift_fresh", lambda x, _: x * torch.from_numpy(np.ones(1, np.float32)).to(x.device)),
        "new_tensor": ("new_tensor", lambda x, _: x * x.new_tensor([2.0])),
        "list as index": ("__getitem__", lambda x, _: x[:, [2, 1, 0]]),
        "host tensor as index": ("index", lambda x, _: x[torch.arange(2)]),
        "to": ("_to_copy", lambda x, _: x * TABLE.to(x.device)),
        "0-dim to": ("_to_copy", lambda x, _: x * torch.tensor(2.0).to(x.device)),
        "0-dim in where": ("where", lambda x, _: torch.where(x > 0, x, torch.tensor(0.0))),
        "assignment to an element": ("copy_", lambda x, _: assign(x, (0, 0, 0, 0), 1.0)),
        "update in place": ("add_", lambda x, _: (torch.zeros(()).add_(1), x)[1]),
        "in backward": ("new_tensor", lambda x, _: in_backward(x, lambda grad: grad * grad.new_tensor(2.0))),
    },
    capture.HOST_RANDOM: {"rand": ("rand", lambda x, _: x if torch.rand(()) < 2 else -x)},
    capture.CHANGED_NUMBER: {
        "counter": ("mul", lambda x, _: x * next(COUNT)),
        "learning rate": ("mul", lambda x, train_step: x * rate(train_step)),
        "0-dim": ("mul", lambda x, train_step: x * torch.tensor(rate(train_step))),
        "keyword": ("add", lambda x, train_step: x.add(x, alpha=rate(train_step))),
    },
    capture.CHANGED_OPS: {
        "op": ("sin", lambda x, train_step: x.cos() if train_step.optimizer.state else x.sin()),
    },
    capture.DEVICE_BRANCH: {
        "is_cuda": ("is_cuda", lambda x, _: x * x.sum().item() if x.is_cuda else x),
        "is_meta": ("is_meta", lambda x, _: x if x.is_meta else x * x.sum().item()),
        "type": ("device", lambda x, _: x * x.sum().item() if x.device.type == "cuda" else x),
    },
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in PLANTED for name in PLANTED[kind]])
def test_a_planted_error_is_found_with_its_op_and_line(planted, kind, name):
    op, error = PLANTED[kind][name]
    line = assign.__code__.co_firstlineno + 2 if "assignment" in name else error.__code__.co_firstlineno
    first = planted(error)[0]
    assert (first.kind, first.line) == (kind, f"{__file__}:{line}") and op in first.op


@pytest.mark.parametrize("module", [random, np.random])
def test_a_draw_outside_torch_is_found_though_both_steps_take_the_same_branch(planted, module):
    findings = planted(lambda x, _: x if module.random() < 2 else -x)
    assert [finding[:2] for finding in findings] == [(capture.HOST_RANDOM, module.__name__)]


def test_a_tensor_that_is_replaced_and_not_updated_in_place_is_found(planted):
    totals = [torch.zeros((), device=META)]

    def error(x, _):
        totals.append(totals[-1] + x.detach().mean())
        return x

    assert [finding[:2] for finding in planted(error)] == [(capture.CHANGED_TENSOR, "aten.add.Tensor")]


def test_a_cache_may_be_filled_from_the_host_in_the_rehearsal_only(planted):
    table = functools.cache(lambda key: torch.tensor([2.0], device=META) * torch.ones((), device=META).item())
    assert planted(lambda x, _: x * table("same")) == []
    assert planted(lambda x, train_step: x * table(rate(train_step)))[0][:2] == (capture.HOST_TENSOR, "tensor")


HARMLESS = {
    "constant 0-dim host tensor": lambda x, _: x * torch.tensor(2.0),
    "draw on the device": lambda x, _: x + torch.randn_like(x),
    "number assigned to a slice": lambda x, _: assign(x, 0, 1.0),
    "number assigned by mask": lambda x, _: assign(x, x > 0, 1.0),
    "device tensor as index": lambda x, _: x[torch.arange(2, device=x.device)],
    "as_tensor of a device tensor": lambda x, _: torch.as_tensor(x, device=x.device),
    "read outside a capture": lambda x, _: x if torch.cuda.is_current_stream_capturing() else x * x.sum().item(),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_a_graph_can_replay_is_no_finding(planted, name):
    assert planted(HARMLESS[name]) == []


@pytest.mark.parametrize(
    "case",
    [
        ("wan-t2v", "model.method=full", "data.mask_floor=0.5"),
        ("wan-i2v", "model.method=lora", CHECKPOINTING),
        ("wan-5b", "model.task=image_to_video", "model.method=lora"),
        ("wan22-i2v", "model.expert=low_noise", "model.method=lora"),
    ],
    ids=" ".join,
)
def test_a_step_on_clips_can_be_captured(prepared, model_of, tmp_path, case):
    clips = (f"data.path={write_clips(tmp_path, [5, 5], (32, 16))}", "data.frames=5", "data.resolution=32")
    train_step, train, steps = prepared(model_of(case[0]), *clips, *case[1:])
    assert steps[0][1]["clean"].shape[2] == 2
    assert audit(train_step, train, steps) == [] and train_step._eager_reason is None
