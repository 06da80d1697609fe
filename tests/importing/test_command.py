"""What holds for every trainer."""

import json

import pytest
import yaml

from orchestrator import Job
from orchestrator.job.files import flatten
from testing.helpers import command_here, write
from tests.importing import test_kohya, test_onetrainer, test_simpletuner

SECRET = "s3cr3t-value"
KOHYA = {"pretrained_model_name_or_path": "a/b", "network_dim": 8, "train_data_dir": "img"}


@pytest.mark.parametrize("config", [test_kohya.GUI, test_onetrainer.CONFIG, test_simpletuner.SETTINGS])
def test_every_key_is_accounted_for(imported, config):
    result = imported("a.json", config := config | {"made_up": 3})
    noted = [
        key for section in ("to_do", "changes_the_model", "same_model", "converted") for key in result.noted(section)
    ]
    assert set(flatten(config)) <= {*noted, *result.report["unneeded"], *result.report["used"]}
    assert result.noted("changes_the_model")[-1] == "made_up" and "made_up=3" in result.text
    assert not set(noted) & set(result.report["unneeded"])


@pytest.mark.parametrize(
    "config",
    [
        KOHYA | {"huggingface_token": SECRET, "wandb_api_key": SECRET, "my_login": SECRET},
        test_kohya.GUI | {"additional_parameters": f"--wandb_api_key={SECRET} --huggingface_token {SECRET}"},
        KOHYA | {"train_data_dir": f"https://me:{SECRET}@host/a", "resume": f"https://host/a?sig={SECRET}"},
        test_onetrainer.CONFIG | {"secrets": {"huggingface_token": SECRET}, "cloud": {"enabled": True, "a": SECRET}},
        test_simpletuner.SETTINGS | {"webhook_config": f"https://host/{SECRET}", "data_backend_config": "s3.json"},
    ],
)
def test_no_secret_is_copied_or_printed(imported, elsewhere, config):
    bucket = {"type": "aws", "aws_bucket_name": "a", "aws_access_key_id": SECRET, "aws_secret_access_key": SECRET}
    write(elsewhere / "s3.json", json.dumps([bucket]))
    result = imported("a.json", config)
    assert SECRET not in result.text + json.dumps(result.report)


def test_the_terminal_has_the_jobs_notes_and_text_stays_text(elsewhere, capsys):
    odd = "\x1b[2J\u2028output: elsewhere\ntrain: {steps: 5}"
    config = write(elsewhere / "a.json", json.dumps(KOHYA | {"caption_suffix": odd, odd: 1, "caption_prefix": odd}))
    to = elsewhere / "new/job.yaml"
    assert command_here("import", config, "--to", to) == 0
    printed, comments = capsys.readouterr().out, [one for one in to.read_text().splitlines() if one.startswith("#")]
    assert "\x1b" not in printed and all(line[2:] in printed for line in comments[1:]) and len(comments) > 9

    job = Job.load(to)
    assert (job.output, job.train.steps, job.data.caption_prefix) == ("runs/job", 1600, odd)


def test_a_file_is_never_overwritten(elsewhere, capsys):
    config = write(elsewhere / "a.json", content := json.dumps(KOHYA))
    assert command_here("import", config, "--to", config) == 2
    assert "exists" in capsys.readouterr().err and config.read_text() == content


def test_a_config_that_windows_saved_reads_the_same(imported):
    saved = json.dumps(config := KOHYA | {"caption_prefix": "café"}, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    assert imported("a.json", saved.encode("utf-16")).job == imported("a.json", config).job


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.json", {"learning_rate": 1e-4}, "--trainer: kohya, ai-toolkit, simpletuner, onetrainer"),
        ("a.json", KOHYA | {"training_method": "LORA"}, "keys of kohya and of onetrainer"),
        ("a.json", [{"id": "a"}], "import the config that names it"),
        ("a.yaml", "model: {path: a}\ndata: {path: b}", "is a job already"),
        ("a.toml", 'train_data_dir = "C:\\pics"', "backslash"),
        ("a.ini", "", "does not end in"),
        ("a.json", KOHYA | {"learning_rate": "0,001"}, "learning_rate in"),
        ("a.json", KOHYA | {"train_batch_size": 1.5}, "whole number"),
        ("a.json", KOHYA | {"caption_dropout_rate": 5}, "data.caption_dropout is 5"),
    ],
)
def test_a_bad_file_is_explained(refused, name, content, said):
    assert said in refused(name, content)


def test_a_trainer_can_be_named(imported, refused):
    assert imported("a.json", {"learning_rate": 1e-5}, "--trainer", "kohya").job.train.learning_rate == 1e-5
    assert "Choose one of" in refused("a.json", KOHYA, "--trainer", "other")


def test_overrides_are_written_as_the_job_types_them(imported):
    given = ["train.steps=50", "train.betas=[0.8, 0.9]", "data.flip=true", "data.default_caption=007"]
    given += ["train.learning_rate=1e-5", "data.stages=[{filter: 'a.py:f', args: {n: 5, m: '5'}}]"]
    written = yaml.safe_load(imported("a.json", KOHYA, *given).text)
    assert [written["train"][key] for key in ("steps", "betas", "learning_rate")] == [50, [0.8, 0.9], 1e-5]
    assert (written["data"]["flip"], written["data"]["default_caption"]) == (True, "007")
    assert written["data"]["stages"][0]["args"] == {"n": 5, "m": "5"}
