"""A GPU's lack of memory, raised on CPU at the places where it would be, until the worker has given up enough."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.models.attention import BasicTransformerBlock
from PIL import Image

from orchestrator import JobError
from orchestrator.loading.encode import Encoder
from orchestrator.models import catalog, compiling, offload
from orchestrator.training.distributed import host_memory
from orchestrator.training.speedups import graphs
from orchestrator.training.step import TrainStep
from orchestrator.training.transfer import Transfer
from testing import steps
from testing.helpers import assert_within_rounding, difference
from testing.in_process import Listener, train_here
from testing.inputs import CPU
from testing.pipelines import FAMILIES, job_of, reference_for
from testing.stand_in import StandIn, compiling_pays


@pytest.fixture
def job(tiny, photos, tmp_path):
    more = ("train.steps=3", "train.epsilon=1e-6", "validation.prompts=a", "validation.inference_steps=1")
    return job_of(tiny("sdxl"), photos, tmp_path / "run", *more, "data.max_aspect=1")


@pytest.fixture
def lacking(monkeypatch):
    """Makes a method raise while a condition holds of the worker's step and the method's arguments."""
    made, init = [], TrainStep.__init__
    monkeypatch.setattr(TrainStep, "__init__", lambda self, *given: (init(self, *given), made.append(self))[0])

    def patch(owner, name, condition):
        real = getattr(owner, name)

        def method(*given, **named):
            if not any(torch.is_tensor(one) and one.is_meta for one in given) and condition(made[-1], *given):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return real(*given, **named)

        monkeypatch.setattr(owner, name, method)

    return patch


def changes(listener):
    return [one.partition("Going on with ")[2].partition(",")[0] for one in listener.messages if "GPU ran out" in one]


@pytest.mark.parametrize("recorder", [None, StandIn()], ids=["eager", "graphs"])
def test_a_run_recomputes_and_then_offloads_until_it_fits(job, lacking, monkeypatch, recorder):
    reference = reference_for(job)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: recorder)
    lacking(BasicTransformerBlock, "forward", lambda step, *_: step.model.training and step.placement.offload.count < 5)
    run = train_here(job, listener := Listener())
    kinds = [one.rpartition("blocks ")[2] for one in changes(listener)]
    assert list(dict.fromkeys(kinds)) == ["the encoders offloaded", "recomputed", "offloaded"]
    summary = run.summary
    assert (summary["gradient_checkpointing"], summary["restarts"], summary["fallbacks"]) == (1, 0, {})
    assert 5 <= summary["offloaded_blocks"] < 8 and (summary["graphed_share"] > 0.8) == bool(recorder)
    assert_within_rounding(run, reference)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("which", [0, 0.5, 0.99])
def test_a_backward_pass_that_breaks_off_adds_each_gradient_once(tiny, method, which):
    job, family, inputs = steps.prepared(tiny("sdxl"), f"model.method={method}")
    step, failures = steps.step_of(job, family), [torch.OutOfMemoryError()] * 2
    plain = steps.gradient(step, inputs)

    def failing(_):
        if failures:
            raise failures.pop()

    list(step.parameters.values())[int(which * len(step.parameters))].register_hook(failing)
    step.accumulate(inputs, 0)
    torch.testing.assert_close(step.flat_grads, 2 * plain)
    assert not failures and 0 < step.placement.checkpointing < 0.5


def test_a_failed_pass_holds_no_tensor_when_the_next_begins(tiny, monkeypatch):
    job, family, inputs = steps.prepared(tiny("sdxl"), "model.method=lora")
    step, outputs, alive = steps.step_of(job, family, "train.gradient_checkpointing=0.3"), [], []

    def failing(module, given, output):
        if not outputs:
            outputs.append(weakref.ref(given[0].untyped_storage()))
            raise torch.OutOfMemoryError

    step.model.denoiser.down_blocks[1].attentions[0].transformer_blocks[0].ff.register_forward_hook(failing)
    step.model.denoiser.register_forward_pre_hook(lambda *_: alive.extend(one() is not None for one in outputs))
    gc.disable()
    try:
        step.accumulate(inputs, 0)
    finally:
        gc.enable()
    assert alive == [False]


def test_a_capture_that_breaks_off_joins_the_second_stream_and_trusts_none_of_its_copies(tiny, monkeypatch):
    job, family, inputs = steps.prepared(tiny("sdxl"), "model.method=lora")
    step = steps.step_of(job, family, "model.offload=99")
    plain, step.placement.offload.stream = steps.gradient(step, inputs), mock.Mock()
    with mock.patch.object(offload, "_copy"):  # a capture only records them
        step.placement.offload.stream.start.side_effect = torch.OutOfMemoryError
        with pytest.raises(torch.OutOfMemoryError):
            step.add_gradients(inputs)
    assert step.placement.offload.stream.method_calls[-1] == mock.call.join()
    step.placement.offload.stream = None
    for weight in step.placement.offload.weights:
        weight.data.zero_()
    step.flat_grads.zero_()
    step.add_gradients(inputs)
    torch.testing.assert_close(step.flat_grads, plain)


def test_compiled_blocks_that_do_not_fit_go_before_anything_is_recomputed(job, lacking, monkeypatch, tmp_path):
    reference, passes = reference_for(job), itertools.count()
    compiling_pays(monkeypatch, tmp_path, 1)
    monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
    lacking(TrainStep, "loss_sum", lambda step, _, inputs: step.compiled.covers(inputs) and next(passes))
    summary = (run := train_here(job)).summary
    assert (summary["compiled_shapes"], summary["gradient_checkpointing"], summary["fallbacks"]) == (0, 0, {})
    assert_within_rounding(run, reference)


def test_graphs_come_back_when_compiled_blocks_that_left_them_no_room_are_given_up(job, lacking, monkeypatch, tmp_path):
    compiling_pays(monkeypatch, tmp_path, 1, seconds=lambda compiled: 1.1 if compiled else 1)
    monkeypatch.setattr(compiling, "_compiled", lambda forward: forward)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    lacking(StandIn, "capture", lambda step, *_: step.compiled.shapes)
    summary = train_here(job).summary
    assert (summary["compiled_shapes"], summary["graphed_share"], summary["eager_reason"]) == (0, 1, None)


def test_a_batch_that_the_prefetcher_has_no_room_for_stays_on_the_host(monkeypatch):
    for name in ("Stream", "device", "stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(Transfer, "_move", mock.Mock(side_effect=torch.OutOfMemoryError))
    tensors, arrived = (transfer := Transfer(torch.device("cuda", 0), False)).send({"noise": torch.ones(2)})
    transfer.receive(tensors, arrived)
    assert tensors["noise"].tolist() == [1, 1]


def test_nothing_is_offloaded_to_a_host_that_has_no_room(tiny, monkeypatch):
    job, family, _ = steps.prepared(tiny("sdxl"), "model.method=lora")
    placement = steps.step_of(job, family, device=torch.device("meta")).placement
    monkeypatch.setattr(host_memory, "free_bytes", lambda: 100)
    assert not placement.offload_more()


def test_a_model_that_does_not_fit_as_it_loads_is_offloaded(tiny, monkeypatch, logged):
    job, family, inputs = steps.prepared(tiny("sdxl"), "model.method=lora")
    plain, keep = steps.gradient(steps.step_of(job, family), inputs), offload.Offload.keep

    def failing(self, count):
        keep(self, count)
        if count < 6:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(offload.Offload, "keep", failing)
    step = steps.step_of(job, family)
    assert step.placement.offload.count >= 6 and "blocks offloaded" in logged[-1]
    torch.testing.assert_close(steps.gradient(step, inputs), plain)


def test_the_optimisers_state_takes_the_graphs_memory(job, lacking, monkeypatch):
    def half_made(step, optimizer, *_):
        if lacks := not step.graphs.captures > 1 and step.graphs.holds_memory:
            optimizer.state[next(iter(step.parameters.values()))]["step"] = torch.zeros(())
        return lacks

    reference = reference_for(job)
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    lacking(torch.optim.AdamW, "_init_group", half_made)
    run = train_here(job)
    assert run.summary["graphed_share"] == 1
    assert_within_rounding(run, reference)


def test_graphs_pause_for_the_encoders_and_come_back(job, lacking, monkeypatch):
    reference, failures = reference_for(job), [True]
    monkeypatch.setattr(graphs, "recorder_for", lambda device: StandIn())
    monkeypatch.setattr(graphs, "_FIRST_PAUSE", 2)
    lacking(Encoder, "_encode", lambda step, *_: step.graphs.holds_memory and failures and failures.pop())
    run = train_here(job, listener := Listener())
    assert (run.summary["graphed_share"], run.summary["eager_reason"]) == (4 / 6, None)
    assert listener.messages == ["CUDA graphs are paused while the encoders need their memory."]
    assert_within_rounding(run, reference)


@pytest.mark.parametrize("holdout", [0, 2])
def test_a_cold_cache_fits_with_the_encoders_offloaded_and_one_image_at_a_time(job, lacking, holdout):
    reference = reference_for(job := job.replace({"validation.holdout": holdout}))
    lacking(AutoencoderKL, "encode", lambda step, vae, pixels: len(pixels) > 1)
    run = train_here(job, listener := Listener())
    assert changes(listener) == ["the encoders offloaded"] and run.summary["encoders_offloaded"]
    assert run.summary["images_encoded"] == reference.summary["images_encoded"]
    assert_within_rounding(run, reference)
    assert difference(run.grid(), reference.grid()) < 0.1


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_an_offloaded_text_encoder_gives_the_same_and_holds_nothing_between_calls(tiny, photos, tmp_path, name):
    family, captions = catalog.identify(job_of(tiny(name), photos, tmp_path).model), ["a fox", ""]
    encoder = Encoder(family, ["fp32"], CPU, None)
    plain = family.encode_captions(encoder.module("text_encoder"), captions, family.tokenize(captions))
    assert encoder.offload_for_lack_of_memory()
    for _ in range(2):
        found = family.encode_captions(module := encoder.module("text_encoder"), captions, family.tokenize(captions))
        rounding = 1e-7 * (name == "ernie-image")  # its empty caption is one token, which differs by 4e-9
        torch.testing.assert_close(found, plain, rtol=0, atol=rounding)
        matrices = [one.weight for one in module.modules() if isinstance(one, torch.nn.Linear | torch.nn.Embedding)]
        assert not any(one.untyped_storage().nbytes() for one in matrices)
        encoder.park("text_encoder")


def test_blocks_leave_for_a_sample_grid_and_come_back(job, lacking):
    reference = reference_for(job)
    lacking(
        BasicTransformerBlock, "forward", lambda step, *_: not step.model.training and not step.placement.offload.count
    )
    run = train_here(job, listener := Listener())
    assert changes(listener)[-1].endswith("for the moment") and not run.summary["offloaded_blocks"]
    assert_within_rounding(run, reference)
    assert difference(run.grid(), reference.grid()) < 0.1


def test_an_image_is_decoded_in_tiles_and_none_is_encoded_so(job, lacking):
    reference = reference_for(job)
    lacking(AutoencoderKL, "_decode", lambda step, vae, *_: not vae.use_tiling)
    lacking(AutoencoderKL, "_encode", lambda step, vae, *_: vae.use_tiling or vae.use_slicing)
    run = train_here(job, listener := Listener())
    assert listener.messages == ["The GPU ran out of memory. Decoding the image in tiles."] * 2
    assert_within_rounding(run, reference)
    assert run.grid().size == reference.grid().size


def test_sample_offloads_until_it_fits_or_says_what_to_do(job, tmp_path, monkeypatch, logged):
    run, forward = reference_for(job), BasicTransformerBlock.forward
    plain = run.sample(tmp_path / "plain", count=1)[0]

    def failing(self, *given, **named):
        if not given[0].is_meta and len(logged) < messages:
            raise torch.OutOfMemoryError
        return forward(self, *given, **named)

    monkeypatch.setattr(BasicTransformerBlock, "forward", failing)
    logged.clear()
    messages = 3
    assert difference(Image.open(run.sample(tmp_path / "small", count=1)[0]), Image.open(plain)) == 0
    assert "text encoders offloaded" in logged[0] and "blocks offloaded" in logged[2]
    messages = 99
    with pytest.raises(JobError, match="CUDA_VISIBLE_DEVICES"):
        run.sample(tmp_path / "none", count=1)
