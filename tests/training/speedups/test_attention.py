"""The trial of attention kernels, with the two that a CPU has. Their times are given."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from orchestrator.events import FastPathFailed, FastPathUse
from orchestrator.first_use import ATTENTION, FirstUse
from orchestrator.training.precision import Precision
from orchestrator.training.speedups import attention, attention_kernels
from orchestrator.training.speedups.attention import fastest
from orchestrator.training.speedups.attention_kernels import Copy, Recording
from testing.helpers import assert_within_rounding
from testing.in_process import Listener, train_here
from testing.inputs import CPU
from testing.pipelines import job_of
from testing.stand_in import StandIn, flash_is_fastest, train_with

KERNELS = ("cudnn", "flash", "efficient")


def first_kernel():
    return SDPBackend(torch._C._get_sdp_priority_order()[0]), torch.compiler.config.cache_key_tag


def spoil(monkeypatch, change):
    """The flash kernel's outcome."""
    outcome = Copy.outcome

    def spoilt(self, backend):
        found = outcome(self, backend)
        return change(found) if backend == SDPBackend.FLASH_ATTENTION else found

    monkeypatch.setattr(Copy, "outcome", spoilt)


def wrong_gradient(found):
    return found | {"key's gradient": 2 * found["key's gradient"]}


def failing(found):
    raise RuntimeError("No execution plans support the graph.")


def wider(inputs):
    return inputs | {name: inputs[name].repeat(1, 1, 1, 2) for name in ("clean", "noise")}


def test_the_fastest_order_counts_what_each_kernel_cannot_take():
    plain, masked = {"default": 10, "flash": 6, "cudnn": 8, "efficient": 10}, {"default": 5, "cudnn": 2, "efficient": 5}
    assert fastest([plain, masked], KERNELS) == ("flash", "cudnn", "efficient")
    assert fastest([masked], KERNELS) == ("cudnn", "efficient", "flash")
    assert fastest([{"default": 10, "cudnn": 9.9}], KERNELS) == fastest([{"default": 1}], KERNELS) == ()
    assert fastest([], KERNELS) == ()


def test_a_copy_has_the_calls_strides_and_mask_and_fewer_samples(monkeypatch):
    monkeypatch.setattr(attention_kernels, "_MOST_VALUES", 2 * 3 * 5 * 8)
    query, key, value = (one.transpose(1, 2) for one in torch.randn(4, 5, 3, 24).chunk(3, -1))
    mask = (torch.arange(5) < 3).expand(4, 1, 1, 5)
    with Recording() as real:
        scaled_dot_product_attention(query, key, value, mask, scale=0.5)
        scaled_dot_product_attention(query=query, key=key, value=value, attn_mask=mask, scale=0.5)
    ((call, times),) = real.calls.items()
    copy = Copy(call, CPU, Precision.choose("fp32", CPU).autocast)
    with Recording() as copied:
        found = copy.outcome(SDPBackend.FLASH_ATTENTION)
    (own,) = copied.calls
    assert (times, copy.share, own.options) == (2, 0.5, (("scale", 0.5),))
    assert own.layouts == tuple(one._replace(shape=(2, *one.shape[1:])) for one in call.layouts)
    assert found["value's gradient"][:, :, :3].all() and not found["value's gradient"][:, :, 3:].any()
    torch.testing.assert_close(found, copy.outcome(SDPBackend.MATH))
    assert copy.outcome(SDPBackend.CUDNN_ATTENTION) is None and copy.seconds(None, StandIn()) > 0


@pytest.fixture
def tried(step_of, least_sd, monkeypatch):
    flash_is_fastest(monkeypatch)

    def make(*overrides):
        (step, inputs), listener = step_of(least_sd, *overrides), Listener()
        step.first_use = FirstUse(listener.emit)
        return step, inputs, listener

    return make


@pytest.mark.parametrize("on_cpu", [False, True])
def test_there_is_no_trial_on_cpu_or_when_the_job_says_so(step_of, least_sd, monkeypatch, on_cpu):
    if not on_cpu:
        flash_is_fastest(monkeypatch)
    step, inputs = step_of(least_sd, f"train.attention_backend={'auto' if on_cpu else 'default'}")
    assert not step.attention.is_new(inputs)
    step.accumulate(inputs, 0)
    assert step.attention.chosen is None


def test_the_choice_holds_in_recomputed_blocks_and_not_outside_the_pass(tried):
    (step, inputs, listener), seen = tried("train.gradient_checkpointing=true"), []
    with sdpa_kernel([SDPBackend.MATH, *attention.FUSED.values()], set_priority=True):
        generator = torch.get_rng_state()
        step.attention.prepare(inputs)
        assert torch.equal(generator, torch.get_rng_state()) and not step.flat_grads.any()
        layer = next(one for name, one in step.model.named_modules() if name.endswith("attn1"))
        layer.register_forward_pre_hook(lambda *_: seen.append(first_kernel()))
        step.accumulate(inputs, 0)
        assert first_kernel() == (SDPBackend.MATH, "")
    assert (
        step.attention.chosen == "flash" and seen == [(SDPBackend.FLASH_ATTENTION, ",".join(step.attention.order))] * 2
    )
    assert listener.events == [FastPathUse(0, ATTENTION, True), FastPathUse(0, ATTENTION, False)]


def test_a_call_that_no_fused_kernel_takes_still_runs(tried):
    step, inputs, _ = tried()
    step.attention.prepare(inputs)
    with step.attention.used_for(inputs):  # on CPU, only the math kernel takes a value of another width
        assert scaled_dot_product_attention(*torch.ones(2, 1, 1, 2, 4), torch.ones(1, 1, 2, 6)).shape == (1, 1, 2, 6)


@pytest.mark.parametrize("change", [wrong_gradient, failing])
def test_a_wrong_or_failing_kernel_does_not_count(tried, monkeypatch, change):
    spoil(monkeypatch, change)
    step, inputs, _ = tried()
    step.accumulate(inputs, 0)
    assert step.attention.chosen == "default" and not step.attention.is_new(wider(inputs))


def test_a_kernel_that_is_wrong_for_a_later_shape_is_given_up(tried, monkeypatch, logged):
    step, inputs, listener = tried()
    step.accumulate(inputs, 0)
    spoil(monkeypatch, wrong_gradient)
    step.accumulate(inputs, 0)
    assert step.attention.chosen == "flash"
    step.accumulate(wider(inputs), 0)
    reason = "the flash kernel's key's gradient differed from the eager one by 100.0%"
    assert step.attention.chosen == "default" and listener.of(FastPathFailed) == [FastPathFailed(ATTENTION, reason)]
    assert reason in logged[-1]


def test_a_crash_leaves_the_first_use_open(tried, monkeypatch):
    spoil(monkeypatch, lambda found: exit())
    step, inputs, listener = tried()
    with pytest.raises(SystemExit):
        step.accumulate(inputs, 0)
    assert listener.events == [FastPathUse(0, ATTENTION, True)]


def test_a_sharded_step_makes_no_extra_pass(tried):
    (step, inputs, _), passes, chosen = tried(), [], []
    step.gatherer = object()  # as a sharded step has
    step.model.register_forward_hook(lambda *_: passes.append(1))
    for _ in range(2):
        step.accumulate(inputs, 0)
        chosen.append(step.attention.chosen)
    assert (len(passes), chosen) == (2, [None, "flash"])


def test_a_run_with_graphs_and_dropout_trains_alike(least_sd, photos, tmp_path, monkeypatch):
    job = job_of(least_sd, photos, tmp_path / "run", "train.steps=2", "model.lora.dropout=0.1", "train.epsilon=1e-6")
    reference = train_here(job.replace({"output": str(tmp_path / "plain")}))
    flash_is_fastest(monkeypatch)
    run, messages = train_with(StandIn(), job, monkeypatch)
    assert run.summary["graphed_share"] == 1 and not any("Going on" in text for text in messages)
    assert_within_rounding(run, reference)
