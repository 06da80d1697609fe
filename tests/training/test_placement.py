"""Recomputed and offloaded blocks give the plain step's gradient."""

import itertools

import pytest
import torch

from orchestrator import JobError
from orchestrator.models import blocks, offload
from orchestrator.training import step as step_module
from orchestrator.training.speedups import graphs
from testing import steps
from testing.helpers import assert_within_rounding
from testing.in_process import Listener, train_here
from testing.pipelines import FAMILIES, job_of, reference_for
from testing.stand_in import StandIn

CASES = [(name, "model.method=lora") for name in ("ddpm", *FAMILIES)]
CASES += [(name, "model.method=controlnet data.conditioning=gray") for name in ("sdxl", "pixart-sigma")]


class LateStream:
    """The worst that a second stream may do: spoil a slot at once, and fill it only when it is waited for."""

    def __init__(self, device=None):
        self.pending, self.started = [], 0

    def start(self, copies):
        self.started += 1
        self.pending += copies
        for target, _ in copies:
            target.fill_(255)

    def join(self):
        while self.pending:
            target, source = self.pending.pop(0)
            target.copy_(source)


@pytest.fixture
def late(monkeypatch):
    monkeypatch.setattr(step_module, "side_stream_for", LateStream)


def calls_of(modules):
    calls = []
    for module in modules:
        module.register_forward_pre_hook(lambda module, _: calls.append(module))
    return calls


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_each_share_and_offloading_give_the_plain_gradient(tiny, ddpm, late, name, settings):
    job, family, inputs = steps.prepared(ddpm if name == "ddpm" else tiny(name), *settings.split())
    step = steps.step_of(job, family)
    own = blocks.blocks_in(step.model.denoiser)
    calls, plain = calls_of(own), steps.gradient(step, inputs)
    unused = step.model.denoiser.mode_blocks["image_cond"] if name == "flux3-klein" else ()  # they are for references
    assert calls == [block for block in own if block not in unused] and plain[:-1].norm() > 0

    placement, passes = step.placement, []
    for share, count in [(0, len(own)), (0.3, 0), (0.5, len(own) // 2 + 1), (1, 1), (1, len(own))]:
        placement.recompute(share)
        placement.move(count)
        torch.testing.assert_close(steps.gradient(step, inputs), plain, rtol=1e-5, atol=1e-6)
        assert placement.offload.count == count and placement.offload.stream
        calls.clear()
        step.add_gradients(inputs)
        passes.append(len(calls))
    assert len(own) - len(unused) == passes[0] and sorted(passes) == passes and passes[3] == passes[4]
    assert passes[0] < passes[2] < passes[3] or "controlnet" in settings  # whose base partly has no backward pass


@pytest.mark.parametrize("share", [0, 1])
@pytest.mark.parametrize("quantize", ["fp8", "int8", "nf4"])
def test_a_quantised_model_is_offloaded_from_the_start_or_later(tiny, late, quantize, share):
    job, family, inputs = steps.prepared(tiny("sdxl"), "model.method=lora")
    settings = (f"model.quantize={quantize}", f"train.gradient_checkpointing={share}")
    later, early = (steps.step_of(job, family, *settings, f"model.offload={count}") for count in (0, 99))
    plain = steps.gradient(later, inputs)
    later.placement.move(7)
    for step in (early, later):
        torch.testing.assert_close(steps.gradient(step, inputs), plain)
        assert step.placement.offload.stream.started
    assert len({one.untyped_storage() for one in early.placement.offload.weights}) == offload.SLOTS


def test_a_pass_fetches_all_but_its_first_block_ahead_and_those_at_its_turn_only_once(tiny, late):
    job, family, inputs = steps.prepared(tiny("sdxl"), "model.method=lora")
    step = steps.step_of(job, family, "model.offload=99", "train.gradient_checkpointing=true")
    steps.gradient(step, inputs)
    stream, count = step.placement.offload.stream, step.placement.offload.count
    stream.started = 0
    step.add_gradients(inputs)
    # Backwards, the last two are in their slots already, and the first lies before every adapter.
    assert stream.started == (count - 1) + (count - offload.SLOTS - 1) and not stream.pending


def test_a_second_stream_that_spoils_the_pass_is_not_used(tiny, monkeypatch, logged):
    job, family, inputs = steps.prepared(tiny("sdxl"), "model.method=lora")
    monkeypatch.setattr(step_module, "side_stream_for", LateStream)
    monkeypatch.setattr(LateStream, "join", lambda self: None)
    found = steps.gradient(steps.step_of(job, family, "model.offload=6"), inputs)
    torch.testing.assert_close(found, steps.gradient(steps.step_of(job, family), inputs))
    assert ["fetched only when they are needed" in one for one in logged] == [True]


def test_an_output_that_is_passed_on_or_changed_in_place_fetches_the_right_block():
    class Block(torch.nn.Linear):
        def forward(self, own, other):
            return super().forward(own).view(1, -1), other

    torch.manual_seed(0)
    model, found = torch.nn.ModuleList(Block(4, 4) for _ in range(5)).requires_grad_(False), []
    for count in (0, 5):
        (moved := offload.Offload(list(model), torch.device("cpu"))).keep(count)
        moved.stream = LateStream()
        own, other = start = [torch.ones(1, 4, requires_grad=True) for _ in range(2)]
        for number, block in enumerate(model):
            other, own = block(own, other)
            other = other.mul_(2) if number % 2 else other
        found.append(torch.autograd.grad((own * other).sum(), start))
    torch.testing.assert_close(*found)


def test_more_blocks_include_fewer_and_are_spread():
    assert all(set(offload.chosen(57, count)) < set(offload.chosen(57, count + 1)) for count in range(57))
    half = offload.chosen(57, 28)
    assert max(after - before for before, after in itertools.pairwise(half)) <= 3


def test_an_offloaded_run_replays_graphs_validates_and_carries_on_with_another_count(
    tiny, photos, tmp_path, late, monkeypatch
):
    more = ("train.steps=4", "train.epsilon=1e-6", "validation.holdout=2", "validation.every=2", "train.ema_decay=0.9")
    job = job_of(tiny("sdxl"), photos, tmp_path / "run", *more, "validation.prompts=a", "validation.inference_steps=1")
    reference = reference_for(job)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    train_here(job.replace({"train.steps": 2, "model.offload": 5}))
    run = train_here(job.replace({"model.offload": 99, "train.gradient_checkpointing": 0.5}), listener := Listener())
    assert (run.summary["graphed_share"], run.summary["gradient_checkpointing"], run.warnings) == (1, 0.5, [])
    assert any(f"the model has {run.summary['offloaded_blocks']} blocks" in one for one in listener.messages)
    assert_within_rounding(run, reference)
    assert run.grid().tobytes() == reference.grid().tobytes()


def test_true_is_not_one_block(sd, photos, tmp_path):
    with pytest.raises(JobError, match="a number of blocks"):
        job_of(sd, photos, tmp_path).replace({"model.offload": True})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("model.offload=2 model.method=full", "frozen base"),
        ("model.offload=2 train.shard=true", "not sharded"),
        ("model.offload=-1", "model.offload"),
        ("model.offload=0.5", "model.offload"),
        ("model.offload=true", "whole number"),
        ("train.gradient_checkpointing=1.5", "train.gradient_checkpointing"),
        ("model.fp8_matmul=true", "model.quantize=fp8"),
    ],
)
def test_settings_that_cannot_work_are_refused(sd, photos, tmp_path, settings, words):
    with pytest.raises(JobError, match=words):
        train_here(job_of(sd, photos, tmp_path / "run", *settings.split()))
