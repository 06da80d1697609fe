import json

import pytest

from testing.helpers import picture, write, write_folder
from testing.in_process import train_here

CONCEPTS = [
    {"name": "fox", "path": "data/fox", "balancing": 4.0, "balancing_strategy": "SAMPLES", "loss_weight": 2.0,
     "image": {"enable_random_flip": True}, "text": {"enable_tag_shuffling": True}},
    {"name": "off", "path": "gone", "enabled": False},
    {"name": "check", "path": "data/check", "type": "VALIDATION"},
]  # fmt: skip
SAMPLES = [
    {"enabled": True, "prompt": "a fox", "negative_prompt": "", "width": 16, "height": 16, "diffusion_steps": 1},
    {"enabled": False, "prompt": "a cat"},
]
CONFIG = {
    "__version": 11, "training_method": "LORA", "model_type": "STABLE_DIFFUSION_15", "base_model_name": "a/b",
    "resolution": "16", "epochs": 2, "batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 1e-3,
    "learning_rate_scaler": "BOTH", "learning_rate_warmup_steps": 4.0, "lora_rank": 2, "validation": True,
    "text_encoder": {"train": False}, "optimizer": {"optimizer": "ADAMW", "beta2": 0.99, "stochastic_rounding": True},
    "save_every": 2, "save_every_unit": "STEP", "sample_after": 10, "sample_after_unit": "MINUTE",
    "validate_after": 2, "validate_after_unit": "EPOCH", "backup_after": 1, "backup_after_unit": "HOUR",
    "concept_file_name": "training_concepts/concepts.json", "concepts": None,
}  # fmt: skip


@pytest.fixture(autouse=True)
def data(elsewhere):
    write_folder(elsewhere / "data/fox", 2)
    write(elsewhere / "data/check/a.png", picture(99))
    write(elsewhere / "data/check/a.txt", "a fox")
    write(elsewhere / "training_concepts/concepts.json", json.dumps(CONCEPTS))
    write(elsewhere / "training_samples/samples.json", json.dumps(SAMPLES))


def test_a_preset_trains_with_its_concepts_and_samples(imported, sd):
    result = imported("training_presets/fox.json", CONFIG | {"base_model_name": str(sd)}, "tracking.to=[]")
    result.has({"train.batch_size": 4, "train.learning_rate": 2e-3, "train.warmup_steps": 2, "model.lora.alpha": 1})
    result.has({"train.snapshot_every": 1, "validation.every": 2, "train.checkpoint_minutes": 60, "data.flip": True})
    result.has({"validation.prompts": ["a fox"], "train.betas": [0.9, 0.99], "data.crop": "random"})
    (fox,) = result.job.data.sets
    assert (fox.repeats, fox.weight, fox.keep_tags, fox.caption_lines) == (2, 2, 1, True)
    assert result.noted("changes_the_model") == [] and "sample_after" in result.noted("same_model")
    run = train_here(result.job)
    assert run.summary["steps"] == 2 and run.warnings == []
    assert any("validation_loss" in line for line in run.metrics)


def test_concepts_and_samples_may_be_in_the_config(imported):
    inline = CONFIG | {"concept_file_name": "gone.json", "concepts": CONCEPTS, "samples": SAMPLES}
    assert imported("a.json", inline).job == imported("a.json", CONFIG).job


def test_flux_with_its_noise_levels_layers_and_gpus(imported):
    more = {
        "model_type": "FLUX_DEV_1", "transformer": {"weight_dtype": "NFLOAT_4"}, "layer_filter": "attn,ff.net",
        "timestep_distribution": "LOGIT_NORMAL", "noising_bias": 0.2, "noising_weight": 0.5, "multi_gpu": True,
        "dynamic_timestep_shifting": True, "device_indexes": "0,1", "clip_grad_norm": None, "resolution": "512,768",
    }  # fmt: skip
    result = imported("a.json", CONFIG | more)
    result.has({"model.quantize": "nf4", "model.lora.targets": [".*attn.*", r".*ff\.net.*"], "train.batch_size": 8})
    result.has({"train.logit_mean": 0.2, "train.logit_std": 1.5, "train.timestep_shift": "auto"})
    result.has({"train.max_grad_norm": 0, "data.resolution": [768, 512]})
    assert result.noted("changes_the_model") == ["text_encoder_2.train"]  # T5 trains there, unless it is told not to


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"peft_type": "LOHA", "lora_decompose": True}, {"model.lora.type": "loha"}),
        ({"lora_decompose": True}, {"model.lora.type": "dora"}),
        (
            {"peft_type": "LOKR", "lokr_dim": 8, "lokr_full_matrix": True, "lokr_decompose_factor": 4},
            {"model.lora.rank": 16384, "model.lora.lokr_factor": 4},
        ),
        ({"text_encoder_layer_skip": 1}, {"model.clip_skip": 2}),
        (
            {"rescale_noise_scheduler_to_zero_terminal_snr": True},
            {"model.zero_terminal_snr": True, "model.prediction": "v_prediction"},
        ),
        (
            {"learning_rate_scheduler": "COSINE_WITH_HARD_RESTARTS", "learning_rate_cycles": 4.0},
            {"train.lr_schedule": "cosine_with_restarts", "train.lr_cycles": 4},
        ),
        ({"learning_rate_scheduler": "LINEAR", "learning_rate_min_factor": 0.2}, {"train.lr_floor": 0.2}),
        (
            {"model_type": "KREA_2", "timestep_shift": 3, "max_noising_strength": 0.5},
            {"train.timestep_range": [0, 0.75]},
        ),
        (
            {"model_type": "STABLE_DIFFUSION_XL_10_BASE", "text_encoder": {"learning_rate": 1e-5}},
            {"train.text_encoder_learning_rate": [2e-5, 2e-3]},
        ),
    ],
)
def test_adapters_and_recipes(imported, more, expected):
    imported("a.json", CONFIG | more).has(expected)


def test_masks_are_those_of_every_concept_and_tags_are_dropped(imported):
    text = {"tag_dropout_enable": True, "tag_dropout_mode": "RANDOM", "tag_dropout_probability": 0.3}
    job = imported(
        "a.json", CONFIG | {"masked_training": True, "concepts": [CONCEPTS[0] | {"text": text}, CONCEPTS[2]]}
    ).job
    for one in (*job.data.sets, job.validation.data):
        assert (one.mask, one.mask_floor, one.missing_masks) == ("-masklabel", 0.1, "white")
    assert (job.data.sets[0].tag_dropout, job.data.sets[0].keep_tags) == (0.3, 1)


def test_half_a_repeat_is_listed(imported):
    result = imported("a.json", CONFIG | {"concepts": [{"path": "data/fox", "balancing": 0.5}]})
    assert result.job.data.repeats == 1 and result.noted("changes_the_model") == ["concepts[0].balancing"]


@pytest.mark.parametrize("more", [{"model_type": "STABLE_CASCADE_1"}, {"training_method": "EMBEDDING"}])
def test_what_cannot_be_trained_is_named(refused, more):
    assert "{}={}".format(*next(iter(more.items()))) in refused("a.json", CONFIG | more)


@pytest.mark.parametrize(("value", "is_noted"), [(None, True), (False, False)])
def test_adafactor_scales_its_steps_unless_told_not_to(imported, value, is_noted):
    optimizer = {"optimizer": "ADAFACTOR", "relative_step": value, "scale_parameter": False}
    noted = imported("a.json", CONFIG | {"optimizer": optimizer}).noted("changes_the_model")
    assert ("optimizer.relative_step" in noted) == is_noted


def test_a_given_path_keeps_the_concepts_options_and_the_held_out_set(imported, elsewhere):
    write_folder(elsewhere / "moved", 1)
    job = imported("a.json", CONFIG, f"data.path={elsewhere}/moved").job
    assert [(one.path, one.repeats, one.weight) for one in job.data.sets] == [(f"{elsewhere}/moved", 4, 2)]
    assert job.validation.data.path == f"{elsewhere}/data/check"
