"""A key that a job lacks is answered with one that means the same, or with what to do."""

import re

import pytest

from orchestrator import Job, JobError
from orchestrator.job import messages
from orchestrator.job.other_trainers import DIFFERENT, SAME

LEAST = {"model": {"path": "m"}, "data": {"path": "d"}}
KEYS = [key for key, _ in messages.fields(Job)]


def answer(key):
    with pytest.raises(JobError, match=r"^Unknown key") as error:
        Job.from_dict(LEAST, [key if "=" in key else f"{key}=1"])
    return str(error.value).partition(". ")[2]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("network_dim", "model.lora.rank"),
        ("model.lora.network_alpha", "model.lora.alpha"),
        ("network.linear", "model.lora.rank"),
        ("lora.rank", "model.lora.rank"),
        ("train.--max-train-steps", "train.steps"),
        ("train.learningRate", "train.learning_rate"),
        ("train.batchsize", "train.batch_size"),
        ("train.optimiser", "train.optimizer"),
        ("train.save_every_n_steps", "train.snapshot_every"),
        ("train.checkpointing_steps", "train.checkpoint_every"),
        ("train.validation_steps", "validation.every"),
        ("train.guidance_scale", "model.guidance"),
        ("sample.guidance_scale", "validation.guidance_scale"),
        ("data.num_workers", "resources.cpus_per_worker"),
        ("data.keep_tokens", "data.keep_tags"),
        ("data.path=[{path: a, num_repeats: 2}]", "data.repeats"),
        ("data.regularisation", "data.regularization"),
        ("data.stages=[{fliter: 'a:b'}]", "data.stages.filter"),
        ("model.rank", "model.lora.rank"),
        ("train.report_to", "tracking.to"),
        ("data.caption_tag_dropout_rate", "data.tag_dropout"),
        ("train.text_encoder_lr", "train.text_encoder_learning_rate"),
        ("train.learning_rate_te", "train.text_encoder_learning_rate"),
        ("train.clip_skip", "model.clip_skip"),
    ],
)
def test_a_key_that_means_the_same_is_offered(written, meant):
    assert answer(written) == f"Did you mean {meant}?"


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("train.gradient_accumulation_steps", "Set train.batch_size to"),
        ("train.train_batch_size", "one forward pass are train.micro_batch_size"),
        ("train.save_every_n_epochs", "Convert it to steps"),
        ("validation.split", "Convert the share"),
        ("data.reg_data_dir", "regularization: true"),
        ("data.caption_suffix", "a caption stage"),
        ("data.control_path", "data.references for an edit model"),
        ("train.use_ema", "train.ema_decay"),
        ("text_encoder.lr", "Set train.text_encoder_learning_rate"),
        ("model.text_encoder_layer_skip", "one more than this"),
        ("validation.sampler", "no such setting"),
        ("data.height", "data.resolution squared"),
        *(
            (written, "The keys here are")
            for written in (
                *("data.min_aspect", "data.clip", "data.prompts", "train.max_snr_gamma", "train.learning_rate_2"),
                *("train.dropout", "train.checkpoint_hours", "model.lora.weight", "model.text_encoder", "cache.format"),
                *("validation.batch_size", "validation.num_steps", "resources.max_workers"),
                *("tracking.max_steps", "cache.lr"),
            )
        ),
    ],
)
def test_a_key_that_means_something_else_is_not(written, advice):
    assert advice in answer(written) and "Did you mean" not in answer(written)


@pytest.mark.parametrize("written", ["te.lr", "vae.lr", "eval.max_steps", "sample.num_steps", "train.te2.lr"])
def test_another_parts_rate_or_steps_are_not_taken_for_the_trainings(written):
    assert "Did you mean train." not in answer(written)


def test_a_slip_in_any_key_is_corrected():
    for key in KEYS:
        for slipped in {key[:-1], key + key[-1], key[:-2] + key[-1] + key[-2]} - {key}:
            assert answer(slipped) == f"Did you mean {key}?", slipped


def test_every_other_trainers_key_is_answered_with_keys_that_exist():
    for name in {*SAME, *DIFFERENT}:
        said = answer(name)
        assert said == DIFFERENT.get(name, f"Did you mean {SAME.get(name)}?"), name
        named = re.findall(r"\b(?:model|data|train|validation|cache|resources|tracking)(?:\.\w+)+", said)
        assert set(named) <= {*KEYS, "model.lora"}, name
    assert not set(SAME) & set(DIFFERENT)


def test_a_long_key_is_cut():
    with pytest.raises(JobError) as error:
        Job.from_dict(LEAST, ["x" * 100_000 + "=1"])
    assert len(str(error.value)) < 300
