"""Wan 2.2 A14B's two experts: which one a step trains, and what is exported of each."""

import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from orchestrator import JobError, Run
from orchestrator.driver import prepare
from orchestrator.models import experts, trainable
from orchestrator.models.objectives import objective_of
from orchestrator.runfolder.origin import Origin
from orchestrator.training.speedups import graphs
from testing import steps, video_families
from testing.helpers import assert_within_rounding, column, counting
from testing.in_process import Listener, train_here
from testing.inputs import CPU, inputs_of
from testing.video_pipelines import call, clip_job, compare_inputs, denoisers_calls, stock_pipeline, write_clips
from tests.models.loras import part_of, saved
from tests.models.test_single_files import renamed
from tests.models.test_wan_files import ORIGINAL
from tests.training.test_placement import LateStream

HIGH, LOW = PARTS = ("transformer", "transformer_2")
FILES = {HIGH: "high_noise_lora.safetensors", LOW: "low_noise_lora.safetensors"}
# Three micro-batches, so that the second of two ranks has a filler, and a shift that gives each expert half the steps.
TRAINING = ("train.steps=4", "train.batch_size=3", "train.timestep_shift=7", "train.learning_rate=0.02")
TRAINING += (
    "train.seed=1",
    "validation.holdout=1",
    "model.lora.rank=2",
    "model.lora.alpha=3",
    "train.snapshot_every=1",
)
DRAWING = ("validation.prompts=[a fox]", "validation.inference_steps=3", "validation.frames=5")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    write_clips(folder / "clips", [5] * 4)
    for task in ("t2v", "i2v"):
        video_families.tiny(f"wan22-{task}", folder / task)
    return folder


@pytest.fixture
def job_with(shared, tmp_path):
    def make(*overrides, model=shared / "t2v", name="run"):
        return clip_job(model, shared / "clips", tmp_path / name, "data.frames=5", *overrides)

    return make


@pytest.fixture(scope="module")
def lora(shared):
    return train_here(clip_job(shared / "t2v", shared / "clips", shared / "lora", "data.frames=5", *TRAINING))


@pytest.fixture(scope="module")
def alone(shared, lora):
    """A LoKr for one expert, which samples with the other as `lora` left it, and a full fine-tune of the other."""

    def train(name, *overrides):
        settings = ("data.frames=5", *TRAINING, "train.steps=1", f"model.expert={name}", *overrides)
        return train_here(clip_job(shared / "t2v", shared / "clips", shared / name, *settings))

    with counting(trainable.TrainableModel, "load_untrained") as loads:
        high = train("high_noise", *DRAWING, f"model.merge={lora.path}/model/{FILES[LOW]}", "model.lora.type=lokr")
    parts = [list(one.args[0]) for one in loads.call_args_list]
    return SimpleNamespace(high=high, low=train("low_noise", "model.method=full"), parts_at_each_load=parts)


def weights_at(run, step):
    return load_file(next(Path(run.path).glob(f"snapshots/*{step}/weights.safetensors")))


def predictions(modules):
    """Of each expert of a pipeline or a model, for fixed inputs."""
    generator = torch.Generator().manual_seed(0)
    given = (
        torch.randn(1, 4, 2, 4, 4, generator=generator),
        torch.tensor([500.0]),
        torch.randn(1, 3, 16, generator=generator),
    )
    with torch.no_grad():
        return {part: getattr(modules, part).eval()(*given, return_dict=False)[0] for part in PARTS}


def trained(run):
    """The predictions of the last checkpoint's weights, in the model as training builds it."""
    found = predictions(run.pipeline(run.saved_steps[-1]))
    with stock_pipeline(run.job.model.path, False) as base:
        changed = {part for part, one in predictions(base).items() if not torch.allclose(one, found[part], atol=1e-3)}
    assert changed == {"both": {HIGH, LOW}, "high_noise": {HIGH}, "low_noise": {LOW}}[run.job.model.expert]
    return found


def as_the_card_loads(run):
    """Its lines, which use only stock diffusers and peft."""
    folder = Path(run.path) / "model"
    code = re.search(r"```python\n(.*?)pipeline\.to\(device\)", (folder / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("path/to/this/model", str(folder)).replace("path/to/t2v", run.job.model.path)
    exec(code, names := {})
    return names["pipeline"]


@pytest.mark.parametrize("task", ["t2v", "i2v"])
def test_each_expert_gets_what_the_pipeline_gives_it(job_with, shared, task):
    called = compare_inputs(job_with(model=shared / task), steps=5)
    assert called[0] == HIGH and called[-1] == LOW


@pytest.mark.parametrize(("task", "boundary"), [("t2v", 875), ("i2v", 900)])
def test_the_pipeline_uses_an_expert_at_all_the_levels_that_it_trains_on(job_with, shared, task, boundary):
    job, family = prepare.identify(job_with(model=shared / task))
    flow, ends = objective_of(family, job.train, CPU), torch.tensor([1.0, 0.0])
    levels = torch.cat([flow.timesteps(ends, torch.empty(4, 4), one) for one in family.experts])
    timesteps = (1000 * levels).long()  # as the scheduler rounds them
    assert timesteps[1:3].tolist() == [boundary, boundary - 1]
    with stock_pipeline(shared / task, task == "i2v") as pipeline, denoisers_calls(pipeline.components) as calls:
        scheduler, usual = pipeline.scheduler, pipeline.scheduler.set_timesteps
        scheduler.set_timesteps = lambda *given, **named: (
            usual(*given, **named) or setattr(scheduler, "timesteps", timesteps)
        )
        call(pipeline, Image.new("RGB", (64, 16)) if task == "i2v" else None, num_inference_steps=4, guidance_scale=1)
    assert [part for part, *_ in calls] == [HIGH, HIGH, LOW, LOW]


@pytest.mark.parametrize(
    "settings",
    [
        "train.seed=3",
        "train.timestep_shift=12 train.logit_mean=-0.5",
        "train.timesteps=uniform train.timestep_range=[0.5,0.95]",
    ],
)
def test_the_steps_together_have_the_noise_levels_of_a_model_with_one_denoiser(job_with, settings):
    job, family = prepare.identify(job_with(*settings.split()))
    flow, quantiles, clean = objective_of(family, job.train, CPU), (torch.arange(200) + 0.5) / 200, torch.empty(4, 4)
    chosen = Counter(experts.of_step(family, job.train, step) for step in range(1, 301))
    levels = torch.cat([flow.timesteps(quantiles, clean, one).repeat(count) for one, count in chosen.items()])
    alone = flow.timesteps(quantiles, clean)
    assert ((levels[:, None] < alone).float().mean(0) - quantiles).abs().max() < 0.015


def test_a_step_moves_only_its_expert(lora):
    names = [HIGH if "high_noise_loss" in line else LOW for line in lora.metrics if "loss" in line]
    assert Counter(names) == {HIGH: 2, LOW: 2}
    for step in (2, 3, 4):
        before, after = weights_at(lora, step - 1), weights_at(lora, step)
        assert {name.partition(".")[0] for name in after if not torch.equal(before[name], after[name])} == {
            names[step - 1]
        }


def test_the_held_out_loss_is_each_experts_by_its_share(lora, alone):
    high, low = (column(run, "validation_loss")[0] for run in (alone.high, alone.low))
    assert high != pytest.approx(low, rel=0.01)
    assert column(lora, "validation_loss")[0] == pytest.approx((high + low) / 2, rel=1e-4)


@pytest.mark.parametrize("setting", ["train.overlap=true", "train.shard=true"])
def test_two_workers_train_as_one(lora, job_with, on_two_ranks, setting):
    on_two_ranks(job := job_with(*TRAINING, setting))
    assert_within_rounding(Run(job.output), lora)


def test_a_stopped_run_with_offloaded_and_recomputed_blocks_trains_alike(lora, job_with, monkeypatch):
    monkeypatch.setattr("orchestrator.training.step.side_stream_for", LateStream)
    job = job_with(*TRAINING, "model.offload=3", "train.gradient_checkpointing=0.5")
    assert train_here(job, Listener(stop_after=1)).saved_steps[-1] < 4
    assert_within_rounding(run := train_here(job), lora)
    assert run.summary["offloaded_blocks"] == 3
    with pytest.raises(JobError, match=r"other settings: model\.expert was both"):
        train_here(job.replace({"model.expert": "low_noise"}))
    with pytest.raises(JobError, match=r"A branch takes its weights .* model.expert was both"):
        train_here(job_with(*TRAINING, "model.expert=low_noise", name="branch"), origin=Origin.parse(f"{run.path}@2"))


def test_each_expert_has_a_graph_and_its_share_of_recomputed_blocks(job_with):
    recorder = SimpleNamespace(rehearse=lambda run: run(), capture=lambda run: run, reset=lambda: None)
    config, _, inputs = inputs_of(job_with(*TRAINING, "train.gradient_checkpointing=0.5"))
    with mock.patch.object(graphs, "recorder_for", lambda _: recorder):
        step = steps.step_of(config.job, config.family)
    for number in range(1, 5):
        step.begin(number)
        steps.gradient(step, inputs)
        assert {name.partition(".")[0] for name, one in step.parameters.items() if one.grad.any()} == {step.expert.part}
    assert step.graphs.captures == 2
    whole = steps.step_of(config.job, config.family, "train.gradient_checkpointing=false")
    high, low = (steps.saved_bytes(step, one) for one in step.for_each_expert(inputs))
    assert high == low < 0.7 * steps.saved_bytes(whole, inputs)


def test_stock_diffusers_loads_every_export_of_a_lora(lora, tmp_path):
    expected = trained(lora)
    torch.testing.assert_close(predictions(as_the_card_loads(lora)), expected)
    torch.testing.assert_close(predictions(lora.pipeline()), expected)
    with stock_pipeline(lora.export(tmp_path / "merged", "merged"), False) as merged:
        torch.testing.assert_close(predictions(merged), expected)
        assert merged.config.boundary_ratio == 0.875
    assert lora.export(tmp_path / "comfy/fox.safetensors", "kohya") == tmp_path / "comfy"
    with stock_pipeline(lora.job.model.path, False) as pipeline:
        for name in ("high_noise", "low_noise"):
            file = tmp_path / f"comfy/fox_{name}.safetensors"
            assert all(key.startswith("diffusion_model.") for key in load_file(file))
            pipeline.load_lora_weights(file, load_into_transformer_2=name == "low_noise")
        torch.testing.assert_close(predictions(pipeline), expected)


@pytest.mark.parametrize("setting", ["model.lora.init={}", "model.merge={}", "model.path={}"])
def test_a_run_starts_both_experts_of_another(lora, job_with, setting):
    job = job_with(setting.format(lora.path))
    config = prepare.prepare(job, prepare.output_of(job, False))
    model = trainable.load(config.family, config.job.model, torch.float32, 0)
    torch.testing.assert_close(predictions(model), predictions(lora.pipeline()))


def test_one_expert_trains_alone_and_samples_with_the_other(lora, alone):
    assert alone.parts_at_each_load == [[HIGH], [HIGH]] and len(alone.high.videos()) == 1
    assert [file.name for file in Path(alone.high.path, "model").glob("*.safetensors")] == [FILES[HIGH]]
    torch.testing.assert_close(predictions(alone.high.pipeline())[LOW], predictions(lora.pipeline())[LOW])


def test_a_full_fine_tune_exports_a_pipeline_with_both(job_with, alone):
    both = train_here(job_with(*TRAINING, "train.steps=2", "model.method=full", "train.ema_decay=0.5"))
    for run in (both, alone.low):
        with stock_pipeline(Path(run.path, "model"), False) as pipeline:
            torch.testing.assert_close(predictions(pipeline), trained(run))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.timestep_range=[0,0.875]", "high-noise expert serves .* has none of them. .* model.expert=low_noise"),
        ("model.expert=low_noise train.timestep_range=[0.9,1]", "low-noise expert serves .* model.expert=high_noise"),
        ("train.logit_mean=-9", "distribution has next to none"),
        ("train.optimizer=prodigy train.learning_rate=1", "a step trains only one expert's"),
        ("model.merge={unnamed}", "model.merge: nothing shows which expert"),
        ("model.lora.init={unnamed}", "model.lora.init: nothing shows which expert"),
        ("model.lora.init={run} model.expert=low_noise", "adapts the high-noise expert, and model.expert is low_noise"),
    ],
)
def test_what_would_train_the_wrong_expert_or_none_is_refused(lora, job_with, tmp_path, settings, message):
    save_file(
        load_file(Path(lora.path) / "model" / FILES[LOW]), unnamed := tmp_path / "slow_noise_low_poly.safetensors"
    )
    with pytest.raises(JobError, match=message):
        prepare.identify(job_with(*settings.format(unnamed=unnamed, run=lora.path).split()))


@pytest.mark.parametrize("key", ["model.merge", "model.lora.init"])
def test_one_denoiser_takes_either_experts_adapter_and_not_both(lora, job_with, tiny, key):
    prepare.identify(job_with(f"{key}={lora.path}/model/{FILES[LOW]}", model=tiny("wan-t2v")))
    with pytest.raises(JobError, match=f"{key} has the adapters of two experts"):
        prepare.identify(job_with(f"{key}={lora.path}", model=tiny("wan-t2v")))


def test_a_single_file_is_never_taken_for_the_other_expert(shared, job_with, tmp_path):
    tensors = renamed(part_of(shared / "t2v", LOW), "", ORIGINAL)
    named, unnamed = (saved(tmp_path / f"{name}.safetensors", tensors) for name in ("wan_low_noise_14B", "wan"))
    config, low, high = f"model.config={shared / 't2v'}", "model.expert=low_noise", "model.expert=high_noise"
    assert set(prepare.identify(job_with(config, low, model=named))[1].parts.replaced) == {LOW}
    with pytest.raises(JobError, match=r"is the low_noise expert, and model\.expert is high_noise"):
        prepare.identify(job_with(config, high, model=named))
    run = train_here(job_with(config, low, "train.steps=1", model=unnamed))
    with pytest.raises(JobError, match=r"was the low_noise expert in .* model\.expert is high_noise"):
        train_here(job_with(high, model=run.path, name="next"))


def test_another_programs_file_is_for_the_expert_in_its_name(lora, job_with, tmp_path):
    save_file(
        load_file(lora.export(tmp_path / "comfy", "kohya") / "lora_low_noise.safetensors"),
        file := tmp_path / "FoxLowNoise.safetensors",
    )
    job, family = prepare.identify(job_with(f"model.merge={file}"))
    found, expected = predictions(trainable.load(family, job.model, torch.float32, 0)), predictions(lora.pipeline())
    torch.testing.assert_close(found[LOW], expected[LOW])
    assert not torch.allclose(found[HIGH], expected[HIGH], atol=1e-3)
