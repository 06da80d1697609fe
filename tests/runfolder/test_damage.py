"""Damage to a run's files gives a recovery, or one message whose advice works."""

import functools
import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import yaml
from safetensors.torch import load_file

import orchestrator
from orchestrator import JobError, Run, RunError
from orchestrator.driver import base_model, prepare
from orchestrator.job import files as job_files
from orchestrator.models.io.parts import LORA_FILE
from orchestrator.report import charts
from orchestrator.runfolder import RunFolder, model, recovery
from orchestrator.storage import Location
from orchestrator.training.step import TrainStep
from testing.helpers import column, command_here, job_for, picture, starting_weights, weights_of, write, write_folder
from testing.in_process import Listener, train_here

NEWEST = "checkpoints/step-00000004"
UNET = "unet/diffusion_pytorch_model.safetensors"
DAMAGE = {
    "deleted": lambda content: None,
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "overwritten": lambda content: content[:-12] + b"\xff\0" * 4 + content[-4:],
    "a list": lambda content: b"[1]\n",
    "no keys": lambda content: b"{}\n",
}


def damage(file, kind):
    content = DAMAGE[kind](file.read_bytes())
    file.unlink() if content is None else file.write_bytes(content)


def edit(file, change):
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def opened(path):
    return RunFolder(Location.parse(path))


def exported_weights(folder):
    return load_file(Path(folder, UNET))


@pytest.fixture
def undrawn(monkeypatch):
    """The charts are still built, but drawing them takes most of a report's time."""
    monkeypatch.setattr(charts, "as_address", lambda figure: "")


@pytest.mark.parametrize("kind", DAMAGE)
def test_no_file_ends_a_reader_in_a_traceback_or_gives_other_weights(finished, copy, job, kind, monkeypatch):
    monkeypatch.setattr(job_files, "parse", functools.cache(job_files.parse))  # or job.yaml takes most of the time
    files = [file for file in sorted(copy.rglob("*")) if file.is_file() and file.stat().st_size]
    assert len(files) > 25 and {"base.json", "listing.json.gz", "data.json"} < {file.name for file in files}
    for file in files:
        if re.search(r"step-0000000[023]|ray\.log|\.launch", str(file)) and kind != "cut":
            continue  # nothing here reads these, which one kind of damage shows
        whole = file.read_bytes()
        damage(file, kind)
        run = Run(copy)
        if file.suffix in (".yaml", ".jsonl") or file.name in ("manifest.json", "summary.json"):
            assert run.job.model == job.model and repr(orchestrator.compare(run))
        assert run.summary in ({}, finished.summary) and run._repr_html_()
        assert all(line in finished.skipped for line in run.skipped)
        if file.name in ("base.json", "listing.json.gz"):
            assert prepare.prepare(job, opened(copy)).cursor.step == 4
            assert base_model.family_of(opened(copy), run.job)
        resumed = recovery.resume_point(opened(copy)).cursor.step
        assert resumed == (3 if NEWEST in str(file) else 4)
        needed = re.search(r"/model/(?!README)|summary.json", str(file.relative_to(copy.parent)))
        assert recovery.has_finished(opened(copy), 4) == (not needed), file
        try:
            assert recovery.weights(opened(copy), None, True).checkpoint.cursor.step == 4
            assert run.grid().size
        except JobError as error:
            assert re.search(rf"{NEWEST}/(manifest|weights)|samples/step-00000004", str(file))
            assert file.name in str(error) and re.search("Choose", str(error))
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (".orchestrator-run", "emptied"),
        ("job.yaml", "deleted"),
        ("summary.json", "a list"),
        ("metrics.jsonl", "no keys"),
    ],
)
def test_every_command_goes_on_without_the_small_files(finished, copy, job, tmp_path, capsys, undrawn, name, kind):
    damage(copy / name, kind)
    assert command_here("report", copy) == 0
    assert command_here("export", copy, "--to", tmp_path / "out") == 0
    assert command_here("sample", copy, "--to", tmp_path / "drawn", "--count", 1) == 0
    torch.testing.assert_close(exported_weights(tmp_path / "out"), exported_weights(f"{finished.path}/model"))
    if not name.startswith("."):
        assert name in capsys.readouterr().err and name in (copy / "report.html").read_text()
    assert train_here(job.replace({"train.steps": 5})).summary["steps"] == 5
    assert json.loads((copy / ".orchestrator-run").read_text()) and Run(copy).job.train.steps == 5


@pytest.fixture(scope="module")
def relisted(finished, tmp_path_factory):
    """A run without a cache, stopped in an epoch that began on another listing. Returns its job and a copy."""
    folder = tmp_path_factory.mktemp("relisted")
    data = write_folder(folder / "data", 11)
    settings = ("train.steps=7", "train.batch_size=2", "train.micro_batch_size=1", "cache.enabled=false")
    job = job_for(finished.job.model.path, data, folder / "run", *settings, "tracking.to=[]")
    train_here(job.replace({"train.steps": 1}))
    write(data / "added.png", picture(11))
    assert train_here(job, Listener(stop_after=1)).summary["steps"] == 4
    stopped = shutil.copytree(job.output, folder / "stopped")
    return job, stopped, weights_of(train_here(job))


@pytest.mark.parametrize(
    ("pattern", "kind", "said"),
    [
        ("listing.json.gz", "cut", "begins again"),
        ("listings/*", "emptied", "has been made again"),
        ("base.json", "overwritten", "base.json is damaged"),
        ("checkpoints/*4/data.json", "deleted", "goes back to step 1"),
        ("index/*/*", "cut", ""),
    ],
)
def test_a_stopped_run_goes_on_without_its_records_of_the_data_and_the_base(relisted, pattern, kind, said):
    job, stopped, weights = relisted
    shutil.rmtree(job.output)
    (file,) = shutil.copytree(stopped, Path(job.output)).glob(pattern)
    whole = file.read_bytes()
    for other in DAMAGE.keys() - {kind}:
        damage(file, other)
        assert prepare.prepare(job, opened(job.output)).cursor.step == (1 if file.name == "data.json" else 4)
        file.write_bytes(whole)
    damage(file, kind)
    run = train_here(job, listener := Listener())
    assert (run.summary["status"], column(run, "step")) == ("finished", [*range(1, 8)])
    assert said in "".join(listener.shown) and torch.equal(weights_of(run), weights) == (said != "begins again")


def test_a_run_whose_folder_is_deleted_keeps_its_epoch_and_the_record_of_its_base(relisted, tmp_path):
    job, stopped, weights = relisted
    output = shutil.copytree(stopped, tmp_path / "run")
    job, update = job.replace({"output": str(output)}), TrainStep.update

    def deleting(*arguments):
        shutil.rmtree(output, ignore_errors=True)
        return update(*arguments)

    with mock.patch.object(TrainStep, "update", deleting), pytest.raises(RunError, match="Step 5 is saved"):
        train_here(job)
    assert (tmp_path / "run-rescued/base.json").read_bytes() == (stopped / "base.json").read_bytes()
    assert torch.equal(weights_of(train_here(job.replace({"output": f"{output}-rescued"}))), weights)


def test_a_checkpoint_alone_marks_a_run(copy):
    for name in (".orchestrator-run", "job.yaml"):
        (copy / name).unlink()
    assert Run(copy).job.train.steps == 4


def test_any_key_of_the_summary_or_the_metrics_can_be_lost_or_of_another_type(finished, copy, undrawn):
    summary, lines = finished.summary, finished.metrics
    for number, key in enumerate(["status", "steps", "ranks", "diagnosis", "buckets", "wall_seconds"]):
        changed = summary | {key: [[]]} if number % 2 else {name: one for name, one in summary.items() if name != key}
        write(copy / "summary.json", json.dumps(changed))
        write(copy / "live.json", json.dumps(changed))
        assert Run(copy).summary == Run(copy).live == {}
    broken = [{name: one for name, one in line.items() if name != key} for line in lines for key in line]
    broken += [line | {key: "text"} for line in lines for key in line]
    write(copy / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in broken))
    write(copy / "skipped.jsonl", '{"id": 3}\n')
    page = Path(Run(copy).report()).read_text()
    assert "summary.json is damaged" in page and "damaged lines of" in page and "skipped.jsonl" in page
    assert orchestrator.compare(copy)._repr_html_()


def test_a_job_file_that_lost_or_changed_a_setting_does_not_change_the_export(least_sd, photos, tmp_path, logged):
    job = job_for(least_sd, photos, tmp_path / "run", "train.steps=1", "model.lora.alpha=2", "tracking.to=[]")
    run, file = train_here(job), tmp_path / "run/job.yaml"
    whole = file.read_text()
    for number, changed in enumerate([re.sub(r" +alpha:.*\n", "", whole), whole.replace("alpha: 2", "alpha: 7")]):
        file.write_text(changed)
        exported = run.export(tmp_path / str(number)) / LORA_FILE
        torch.testing.assert_close(load_file(exported), load_file(tmp_path / "run/model" / LORA_FILE))
        assert "job.yaml is damaged (model.lora.alpha" in logged.pop()
    train_here(job)
    assert yaml.safe_load(file.read_text()) == yaml.safe_load(whole)

    moved = shutil.copytree(least_sd, tmp_path / "moved")
    file.write_text(whole.replace(str(least_sd), str(moved)))
    assert run.job.model.path == str(moved)

    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(JobError, match=r"give (\S+) as (\S+) of a job with another output") as refusal:
        train_here(job)
    path, key = re.search(r"give (\S+) as (\S+) ", str(refusal.value)).groups()
    other = train_here(job.replace({key: path, "output": str(tmp_path / "other"), "train.learning_rate": 1e-9}))
    torch.testing.assert_close(load_file(f"{other.path}/model/{LORA_FILE}"), load_file(f"{path}/{LORA_FILE}"))


@pytest.mark.parametrize("name", ["weights.safetensors", "manifest.json"])
def test_an_export_never_passes_an_older_step_off_as_the_newest(copy, tmp_path, capsys, name):
    damage(copy / NEWEST / name, "deleted")
    assert command_here("export", copy, "--to", tmp_path / "out") == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert name in message and "other steps are: 2, 3. Choose one with --step" in message
    assert not (tmp_path / "out").exists()
    assert command_here("export", copy, "--to", tmp_path / "out", "--step", 3) == 0


def test_after_a_kill_during_a_checkpoint_the_export_names_its_step(copy, tmp_path, capsys):
    for name in ("summary.json", f"{NEWEST}/manifest.json"):
        (copy / name).unlink()
    assert command_here("export", copy, "--to", tmp_path / "out") == 0
    out, err = capsys.readouterr()
    assert out == f"{tmp_path / 'out'}\n" and "Using step 3. The run reached step 4" in err


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest["cursor"].update(batch=1 + manifest["cursor"]["batch"]),
        lambda manifest: manifest["counts"].pop("samples"),
        lambda manifest: (manifest.pop("checksum"), manifest["cursor"].pop("epoch")),
        lambda manifest: (manifest.pop("checksum"), manifest["files"].pop("optimizer.safetensors")),
        lambda manifest: (manifest.pop("checksum"), manifest["settings"].pop("model")),
        lambda manifest: (manifest.pop("checksum"), manifest.update(counts=[])),
    ],
)
def test_a_manifest_that_is_still_json_is_not_trusted_for_that(copy, logged, change):
    edit(copy / NEWEST / "manifest.json", change)
    assert recovery.resume_point(opened(copy)).cursor.step == 3
    assert "step-00000004 is damaged (manifest.json" in logged[0]


def test_without_a_whole_checkpoint_the_advice_keeps_the_weights(finished, copy, job, tmp_path):
    shutil.rmtree(copy / "model")
    for file in copy.glob("checkpoints/*/optimizer.safetensors"):
        damage(file, "cut")
    with pytest.raises(JobError, match=r"optimizer\.safetensors.* weights of step 4") as refusal:
        train_here(job)
    assert "--fresh" not in str(refusal.value)
    command, key = re.search(r"'orchestrator (.*) NEW', and give NEW as (\S+)", str(refusal.value)).groups()
    assert command_here(*command.split(), tmp_path / "new") == 0
    other = train_here(job_for(tmp_path / "new", job.data.path, tmp_path / "other", "train.steps=1", "tracking.to=[]"))
    assert key == "model.path" and torch.equal(starting_weights(other), weights_of(finished))

    for file in copy.glob("*/*/weights.safetensors"):
        damage(file, "emptied")
    with pytest.raises(JobError, match="its trained steps are lost: --fresh begins again at step 0"):
        train_here(job)


def test_a_damaged_model_is_not_used_and_the_same_command_exports_it_again(finished, copy, job, tmp_path, logged):
    damage(copy / "model" / UNET, "overwritten")
    mine = write(copy / "model/notes.txt", "mine")
    torch.testing.assert_close(Run(copy).pipeline().unet.state_dict(), finished.pipeline().unet.state_dict())
    assert f"{UNET} does not match its checksum" in logged[0]
    with pytest.raises(JobError, match="model is damaged"):
        train_here(job_for(copy, job.data.path, tmp_path / "other"))

    run = train_here(job, listener := Listener())
    assert (run.summary["status"], listener.steps, column(run, "step")) == ("finished", [], [1, 2, 3, 4])
    assert not any("Nothing was trained" in message for message in listener.shown)
    assert (copy / "model" / UNET).read_bytes() == Path(finished.path, "model", UNET).read_bytes() and mine.exists()


def test_a_model_that_was_edited_on_purpose_opens_once_its_manifest_is_deleted(copy):
    for name in ("checkpoints", "snapshots"):
        shutil.rmtree(copy / name)
    edit(copy / "model/scheduler/scheduler_config.json", lambda config: config.update(beta_end=0.03))
    with pytest.raises(JobError, match=r"on purpose, delete \S+/model\.sha256\.json"):
        Run(copy).pipeline()
    (copy / "model.sha256.json").unlink()
    assert Run(copy).pipeline().scheduler.config.beta_end == 0.03


@pytest.mark.parametrize("kind", ["deleted", "emptied", "cut", "a list"])
def test_a_model_without_a_manifest_is_checked_by_its_structure(copy, kind):
    (copy / "model.sha256.json").unlink()
    assert model.damage(opened(copy)) is None
    for file in [file for file in (copy / "model").rglob("*") if file.is_file() and file.name != "README.md"]:
        whole = file.read_bytes()
        damage(file, kind)
        assert "model is damaged" in model.damage(opened(copy)), file
        file.write_bytes(whole)


def test_a_snapshot_outlives_a_run_that_passes_its_step_again(copy, job):
    snapshot = copy / "snapshots/step-00000003/weights.safetensors"
    before = snapshot.read_bytes()
    for rate, again in ((job.train.learning_rate, False), (0.01, True)):
        for step in (3, 4):
            damage(copy / f"checkpoints/step-{step:08d}/weights.safetensors", "cut")
        train_here(job.replace({"train.learning_rate": rate}), listener := Listener())
        assert listener.steps == [3, 4] and snapshot.read_bytes() == before
        assert (copy / "snapshots-2").exists() == again == any("is kept" in one for one in listener.messages)
    new = (copy / "snapshots-2/step-00000003/weights.safetensors").read_bytes()
    assert before != new == (copy / "checkpoints/step-00000003/weights.safetensors").read_bytes()


def test_a_damaged_first_grid_costs_only_the_picture_of_before_and_after(copy, job):
    damage(copy / "samples/step-00000000.png", "cut")
    run = train_here(job.replace({"train.steps": 5}), listener := Listener())
    assert run.grid(5).size and any("step-00000000.png is damaged" in one for one in listener.messages)


def test_a_second_command_on_a_live_run_is_told_how_to_keep_its_steps(copy, job):
    longer = job.replace({"train.steps": 5})
    with opened(copy).claimed():
        for _ in range(2):
            with pytest.raises(JobError, match=r"Another run is writing .* run this command again") as refusal:
                train_here(longer)
            assert "--fresh" not in str(refusal.value)
            (copy / ".lock").unlink(missing_ok=True)
    train_here(longer, listener := Listener())
    assert listener.steps == [5]


def test_warnings_reach_the_report_the_comparison_and_the_card_as_text(finished, copy, undrawn):
    warning = "<script>alert(1)</script> is \x1b[31mlost"
    edit(copy / "summary.json", lambda summary: summary.update(warnings=[warning]))
    run, comparison = Run(copy), orchestrator.compare(copy, finished)
    assert run.warnings == comparison.rows[0]["warnings"] == [warning]
    page = Path(run.report()).read_text()
    for html, own_scripts in ((page, 1), (run._repr_html_(), 0), (comparison._repr_html_(), 0)):
        assert "&lt;script&gt;alert(1)" in html and html.count("<script") == own_scripts and "\x1b" not in html
    assert page.index("&lt;script") < page.index("<dl")
    assert repr(comparison).splitlines()[3].endswith(r"is \x1b[31mlost")  # below the table

    edit(copy / "summary.json", lambda summary: summary.pop("warnings"))
    assert run.warnings == [] and 'id="warnings"' not in Path(run.report()).read_text()
