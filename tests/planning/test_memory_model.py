"""The predictions, against real passes on CPU."""

import re
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from orchestrator import Job
from orchestrator.planning import empty, flops
from orchestrator.planning.memory_model import MemoryModel
from orchestrator.planning.meta import AsOnCuda, Tally
from orchestrator.planning.settings import MemorySettings
from testing import steps
from testing.inputs import CPU
from testing.pipelines import FAMILIES

CASES = [(name, "model.method=lora") for name in ("ddpm", *FAMILIES)]
CASES = [(name, settings + " data.frames=1" * (name == "wan-t2v")) for name, settings in CASES]  # the data is stills
CASES += [("flux", "model.method=full"), ("sd3", "model.lora.text_encoder=true")]
CASES += [(name, "model.method=controlnet data.conditioning=gray") for name in ("sdxl", "pixart-sigma")]


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_the_activations_and_their_peak_are_within_a_tenth_of_a_real_pass(tiny, ddpm, name, settings):
    job, family, inputs = steps.prepared(ddpm if name == "ddpm" else tiny(name), *settings.split())
    model = MemoryModel.of(job, family, torch.float32, torch.float32, 1)
    assert model.trace.offloadable
    assert_like_a_real_pass(model, job, family, inputs)


def assert_like_a_real_pass(model, job, family, inputs):
    for share in (0, 0.5, 1):
        step = steps.step_of(job, family, f"train.gradient_checkpointing={share}")
        gpu = model.gpu(job, MemorySettings(share))
        assert gpu.activations == pytest.approx(steps.saved_bytes(step, inputs), rel=0.1), share
        assert gpu.activations + gpu.workspace == pytest.approx(steps.peak_bytes(step, inputs), rel=0.1), share
    assert gpu.weights == sum(one.nbytes for one in (*step.model.parameters(), *step.model.buffers()))


def test_another_micro_batch_follows_from_the_same_trace(tiny):
    job, family, _ = steps.prepared(tiny("flux"), "model.method=full")
    halved = job.replace({"train.micro_batch_size": 1})
    scaled, traced = (
        MemoryModel.of(one, family, torch.bfloat16, torch.bfloat16, 1).gpu(halved, MemorySettings())
        for one in (job, halved)
    )
    assert scaled.activations == pytest.approx(traced.activations, rel=0.02)


@pytest.mark.parametrize("setting", ["train.optimizer=adamw", "train.optimizer=prodigy", "train.ema_decay=0.9"])
def test_the_optimisers_bytes_are_those_of_a_real_one(tiny, setting):
    job, family, inputs = steps.prepared(tiny("flux"), "model.method=full")
    step = steps.step_of(job := Job.from_dict(job.to_dict(), [setting]), family)
    steps.gradient(step, inputs)
    step.update(2, 1)
    held = [one for state in step.optimizer.state.values() for one in state.values() if torch.is_tensor(one)]
    held += [*step.gradients, *(step.ema.weights.values() if step.ema else ())]
    predicted = MemoryModel.of(job, family, torch.float32, torch.float32, 1).gpu(job, MemorySettings()).optimizer
    assert predicted == pytest.approx(sum(one.nbytes for one in held), rel=0.02)


@pytest.mark.parametrize("quantize", ["none", "fp8", "int8", "nf4"])
def test_the_weights_bytes_are_those_of_a_quantised_and_offloaded_model(tiny, quantize):
    job, family, _ = steps.prepared(tiny("sdxl"), "model.method=lora")
    step = steps.step_of(job := job.replace({"model.quantize": quantize, "model.offload": 6}), family)
    storages = {one.untyped_storage() for one in step.model.parameters()}
    predicted = MemoryModel.of(job, family, torch.float32, torch.float32, 1).gpu(job, MemorySettings(0, 6)).weights
    assert predicted == pytest.approx(sum(one.nbytes() for one in storages), rel=0.03)


def test_every_function_that_a_family_calls_is_cast_as_torchs_header_lists_for_cuda(tiny, ddpm):
    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()

    def listed(*macros):
        bodies = (header.partition(f"#define AT_FORALL_{macro}(_)")[2].partition("\n\n")[0] for macro in macros)
        return {name for body in bodies for name in re.findall(r"_\((\w+)", body)}

    expected = dict.fromkeys(listed("LOWER_PRECISION_FP"), torch.bfloat16)
    expected |= dict.fromkeys(listed("FP32", "FP32_SET_OPT_DTYPE"), torch.float32)
    expected["interpolate"], found = expected["upsample_nearest2d"], {}

    class Noting(AsOnCuda):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            if (name := getattr(func, "__name__", "").strip("_")) in expected and result.is_floating_point():
                found.setdefault(name, set()).add(result.dtype)
            return result

    for name in ("ddpm", *FAMILIES):
        job, family, _ = steps.prepared(ddpm if name == "ddpm" else tiny(name), "model.method=lora")
        model, inputs = empty.model_of(family, job, torch.bfloat16), empty.inputs_of(family, job, 32, torch.bfloat16)
        with Tally(), Noting(torch.bfloat16):
            model(inputs["clean"], inputs["quantiles"], inputs)
    assert found == {name: {expected[name]} for name in found} and {"linear", "layer_norm", "pow"} <= set(found)


def test_sharded_workers_save_no_casts_of_the_weights(tiny):
    job, family, _ = steps.prepared(tiny("flux"), "model.method=full")
    model = MemoryModel.of(job, family, torch.bfloat16, torch.bfloat16, 2)
    whole, sharded = (model.gpu(job.replace({"train.shard": one}), MemorySettings()) for one in (False, True))
    assert sharded.weights == whole.weights / 2 and whole.activations - sharded.activations > 0.3 * whole.weights


@pytest.mark.parametrize("name", ["sdxl", "qwen-image"])
def test_the_flops_are_those_that_torchs_counter_finds_in_a_real_pass(tiny, name):
    job, family, inputs = steps.prepared(tiny(name), "model.method=lora")
    step = steps.step_of(job, family)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # it knows no CPU kernel's
        step.add_gradients(inputs)
    counted = 2 * flops.FlopCounter(job, family, torch.float32, CPU).per_sample(inputs)
    # A fused kernel's backward pass computes the scores again: seven products in all, in place of six.
    assert counter.get_total_flops() < counted < 1.01 * 7 / 6 * counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA L40", None),
        ("NVIDIA A10G", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_only_the_very_gpu_gets_a_published_peak(name, tflops):
    assert flops.published_peak(name) == (tflops and tflops * 1e12)
