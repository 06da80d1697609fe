"""`train --from`."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import JobError
from orchestrator.driver import branching
from orchestrator.runfolder import Checkpoints, RunFolder
from orchestrator.runfolder.origin import Origin, kept_step
from orchestrator.storage import Location
from testing.helpers import assert_within_rounding, column, difference, job_for, weights_of, write_folder
from testing.in_process import Listener, train_here

VARIED = ("data.crop=random", "data.flip=true", "validation.holdout=3", "train.lr_schedule=cosine", "train.steps=8")
KEPT = ("train.checkpoint_every=3", "train.snapshot_every=2", "train.ema_decay=0.9", "validation.every=3")


@pytest.fixture(scope="module")
def whole(least_ddpm, photos, tmp_path_factory):
    """Its checkpoints are of steps 4, 6 and 8, and step 2 has a snapshot. An epoch ends in step 6."""
    job = job_for(least_ddpm, photos, tmp_path_factory.mktemp("runs") / "whole", *VARIED, *KEPT)
    job = job.replace({"validation.images": 1, "validation.inference_steps": 1, "tracking.to": []})
    return job, train_here(job)


@pytest.fixture(scope="module")
def lora(sd, photos, tmp_path_factory):
    options = ("model.lora.rank=2", "model.lora.targets=[to_v]", "train.steps=2", "train.learning_rate=0.05")
    job = job_for(sd, photos, tmp_path_factory.mktemp("runs") / "lora", *options, "validation.holdout=2")
    return job, train_here(job)


def branch(source, step, output, changes=None, listener=None):
    job, run = source
    return train_here(
        job.replace({"output": str(output), **(changes or {})}), listener, origin=Origin.parse(f"{run.path}@{step}")
    )


def tensors(run, step, name):
    return load_file(Path(run.path, f"checkpoints/step-{step:08d}/{name}.safetensors"))


def files_of(run):
    return {path: path.read_bytes() for path in Path(run.path).rglob("*") if path.is_file()}


@pytest.mark.parametrize("step", [4, 6])
def test_with_no_changed_setting_it_equals_the_unbroken_run(whole, tmp_path, step):
    before, listener = files_of(whole[1]), Listener()
    run = branch(whole, step, tmp_path / "branch", listener=listener)
    assert listener.steps == list(range(step + 1, 9))
    assert_within_rounding(run, whole[1])
    assert torch.equal(weights_of(run), weights_of(whole[1]))
    averages = [tensors(one, 8, "average") for one in (run, whole[1])]
    assert all(torch.equal(averages[0][name], averages[1][name]) for name in averages[1])
    assert [difference(run.grid(at), whole[1].grid(at)) for at in (0, 3, 8)] == [0, 0, 0]
    assert (run.warnings, run.summary["restarts"], run.summary["samples"]) == ([], 0, whole[1].summary["samples"])
    assert run.summary["branch"] == {"run": whole[1].path, "step": step, "changes": []}
    assert files_of(whole[1]) == before


def test_another_rate_keeps_the_optimisers_state_and_the_samples(whole, tmp_path):
    run = branch(whole, 4, tmp_path / "branch", {"train.learning_rate": 1e-2, "train.keep_checkpoints": 9})
    ours, theirs = (tensors(one, 4, "optimizer") for one in (run, whole[1]))
    assert theirs and all(torch.equal(ours[key], theirs[key]) for key in theirs)
    assert column(run, "samples") == column(whole[1], "samples")
    rates = zip(column(run, "learning_rate"), column(whole[1], "learning_rate"), strict=True)
    assert [new / old for new, old in rates] == pytest.approx([1] * 4 + [10] * 4)
    assert run.summary["branch"]["changes"] == ["train.learning_rate was 0.001, and is now 0.01"]


@pytest.mark.parametrize(
    ("step", "changes", "said"),
    [(2, {}, "since a snapshot has none"), (4, {"train.optimizer": "adafactor"}, "adafactor cannot use that of adamw")],
)
def test_an_optimiser_that_begins_anew_is_warned_of_at_every_launch(whole, tmp_path, step, changes, said):
    branch(whole, step, tmp_path / "branch", changes, Listener(stop_after=step + 1))
    run = train_here(whole[0].replace({"output": str(tmp_path / "branch"), **changes}))
    assert [said in warning for warning in run.warnings] == [True]
    assert column(run, "samples") == column(whole[1], "samples")
    assert column(run, "loss")[step] == pytest.approx(column(whole[1], "loss")[step])  # it had that step's weights
    counted = [one for key, one in tensors(run, 8, "optimizer").items() if key.endswith("/step")]
    assert {int(one) for one in counted} <= {8 - step} and not torch.equal(weights_of(run), weights_of(whole[1]))


@pytest.mark.parametrize("changes", [{"train.batch_size": 6}, {"train.micro_batch_size": 4}])
def test_other_batches_finish_the_epoch_that_was_under_way(whole, tmp_path, changes):
    run = branch(whole, 4, tmp_path / "branch", changes)
    drawn = [name for names in column(run, "samples") for name in names]
    assert len(set(drawn[:20])) == 20 and set(drawn) == {name for n in column(whole[1], "samples") for name in n}
    assert run.warnings == []


def test_other_data_begins_an_epoch_and_warns_of_the_holdout(whole, tmp_path):
    data = write_folder(tmp_path / "other", 9)
    for path in list(data.iterdir()):
        path.rename(path.with_name(f"new-{path.name}"))
    run = branch(whole, 4, tmp_path / "branch", {"data.path": str(data), "data.resolution": 8})
    later = [name for names in column(run, "samples")[4:] for name in names]
    assert len(set(later[:6])) == len(set(later)) == 6 and all(name.startswith("new-") for name in later)
    assert ["epoch 1 begins again" in run.warnings[0], "other samples are held out" in run.warnings[1]] == [True] * 2
    assert run.grid().width == 8 and not Path(run.path, "samples/step-00000000.png").exists()


@pytest.mark.parametrize(
    ("changes", "keeps"),
    [({"rank": 4, "alpha": 1, "targets": ["to_v", "to_q"], "text_encoder": True}, ()), ({"alpha": 8}, ("lora_A",))],
)
def test_a_larger_lora_begins_as_the_same_model(lora, tmp_path, changes, keeps):
    changes = {f"model.lora.{key}": one for key, one in changes.items()}
    run = branch(lora, 2, tmp_path / "branch", changes | {"train.steps": 3, "train.learning_rate": 1e-12})
    start, trained, carried_on = column(run, "validation_loss")
    assert carried_on == pytest.approx(trained, rel=1e-5) and trained != pytest.approx(start, rel=1e-3)
    assert {key.split(".")[-3] for key in tensors(run, 2, "optimizer")} == set(keeps)
    assert ["adapter matrices that were resized or rescaled" in one for one in run.warnings] == [True]


@pytest.mark.parametrize(
    ("step", "changes", "said"),
    [
        (1, {}, "has not kept step 1. Choose one of 2. To keep more"),
        (2, {"train.steps": 2}, "No step is left to train.* Raise that"),
        (2, {"model.lora.rank": 1}, "does not fit into 1. A branch can keep the rank, or raise it"),
        (2, {"model.lora.targets": ["to_q"]}, "leave out .*to_v, which has been trained"),
        (2, {"model.method": "full", "model.lora": {"targets": "auto", "rank": 16}}, "method was lora.* as model.path"),
        (2, {"data.path": "/nowhere/at/all"}, "nowhere"),
    ],
)
def test_a_branch_that_cannot_be_is_refused_before_anything_is_written(lora, tmp_path, step, changes, said):
    with pytest.raises(JobError, match=said):
        branch(lora, step, tmp_path / "branch", {"train.steps": 3} | changes)
    assert not (tmp_path / "branch").exists()


def test_the_refusal_of_a_changed_setting_offers_a_branch_that_the_same_command_carries_on(whole, tmp_path):
    shutil.copytree(whole[1].path, tmp_path / "fox")
    job = whole[0].replace({"output": str(tmp_path / "fox"), "train.seed": 1, "train.steps": 11})
    with pytest.raises(JobError, match=r"train\.seed was 0") as refusal:
        train_here(job)
    origin = str(refusal.value).partition("'--from ")[2].partition("'")[0]
    assert origin == f"{tmp_path / 'fox'}@8"
    assert train_here(job, Listener(stop_after=9), origin=Origin.parse(origin)).path == str(tmp_path / "fox-2")
    again = train_here(job.replace({"train.checkpoint_every": 50}), listener := Listener(), origin=Origin.parse(origin))
    assert again.path == str(tmp_path / "fox-2") and listener.steps[0] > 9 and again.summary["status"] == "finished"
    others = [
        (job.replace(one), origin) for one in ({"train.seed": 2}, {"train.precision": "bf16"}, {"train.steps": 12})
    ]
    for other, start in (*others, (job, f"{tmp_path / 'fox'}@6"), (job, again.path)):
        assert str(branching.output_of(other, Origin.parse(start), fresh=False)) == str(tmp_path / "fox-3")
    with pytest.raises(JobError, match="holds another run"):
        branching.output_of(job, Origin.parse(whole[1].path), fresh=False)


def test_the_same_command_keeps_its_copy_of_a_checkpoint_that_the_origin_has_deleted(whole, tmp_path):
    shutil.copytree(whole[1].path, tmp_path / "fox")
    job, origin = whole[0].replace({"output": str(tmp_path / "branch")}), Origin.parse(f"{tmp_path}/fox@4")
    branching.make(job, origin, RunFolder(Location.parse(job.output)), print)
    shutil.rmtree(tmp_path / "fox/checkpoints/step-00000004")
    assert_within_rounding(train_here(job, origin=origin), whole[1])


def test_a_base_of_another_architecture_is_refused(whole, ddpm, tmp_path):
    with pytest.raises(JobError, match=r"do not fit .* A branch needs a base of the same architecture"):
        branch(whole, 4, tmp_path / "branch", {"model.path": str(ddpm)})
    assert not (tmp_path / "branch").exists()


def test_a_kill_while_copying_never_leads_to_a_run_from_step_0(whole, tmp_path):
    with mock.patch.object(Checkpoints, "write", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        branch(whole, 6, tmp_path / "branch", {"data.flip": False})
    with pytest.raises(JobError, match=f"has no checkpoint. Run the command with '--from {whole[1].path}@6'"):
        train_here(whole[0].replace({"output": str(tmp_path / "branch")}))
    assert_within_rounding(branch(whole, 6, tmp_path / "branch"), whole[1])


def test_a_branch_goes_to_object_storage_and_back_and_needs_its_origin_no_more(whole, s3, tmp_path):
    shutil.copytree(whole[1].path, tmp_path / "fox@2")  # a folder's own name comes first
    job, local = whole[0].replace({"cache.enabled": False}), Origin.parse(str(tmp_path / "fox@2"))
    assert local.step is None
    remote = RunFolder(Location.parse(f"{s3.upload(tmp_path / 'fox@2/logs', 'runs')}/branch"))
    branching.make(job.replace({"output": str(remote)}), local._replace(step=4), remote, print)
    shutil.rmtree(tmp_path / "fox@2")
    run = train_here(job.replace({"output": str(tmp_path / "back")}), origin=Origin.parse(str(remote)))
    assert_within_rounding(run, whole[1])


def test_a_damaged_step_and_a_wrong_origin_are_named(whole, tmp_path):
    shutil.copytree(whole[1].path, tmp_path / "fox")
    (tmp_path / "fox/checkpoints/step-00000004/weights.safetensors").write_bytes(b"cut")
    with pytest.raises(JobError, match=r"does not match its checksum.* choose one of the steps 2, 6, 8"):
        kept_step(Origin.parse(f"{tmp_path}/fox@4"))
    with pytest.raises(JobError, match=r"is not a run folder\. Give RUN or RUN@STEP"):
        Origin.parse(f"{tmp_path}/fox@last")
    (tmp_path / "sweep.json").write_text(json.dumps({"format_version": 1}))
    with pytest.raises(JobError, match=r"is a sweep\. Give one of its trials"):
        Origin.parse(str(tmp_path))
