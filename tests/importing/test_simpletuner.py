import json

import pytest

from testing.helpers import write, write_folder
from testing.in_process import train_here

BACKENDS = [
    {
        "id": "fox", "type": "local", "instance_data_dir": "datasets/fox", "repeats": 1, "crop": True,
        "crop_aspect": "square", "crop_style": "center", "caption_strategy": "textfile", "resolution": 16,
        "resolution_type": "pixel_area", "instance_prompt": "sks", "prepend_instance_prompt": True,
    },
    {"id": "old", "type": "local", "instance_data_dir": "gone", "disabled": True},
    {"id": "embeds", "dataset_type": "text_embeds", "default": True, "type": "local", "cache_dir": "cache"},
]  # fmt: skip
SETTINGS = {
    "model_family": "sd1x", "model_type": "lora", "lora_rank": 2, "data_backend_config": "config/backends.json",
    "train_batch_size": 2, "max_train_steps": 2, "num_train_epochs": 0, "learning_rate": "1e-3", "use_ema": "false",
    "validation_prompt": "a fox, #1", "validation_num_inference_steps": 1, "validation_resolution": "16x32",
}  # fmt: skip
ENV = """
export MODEL_FAMILY='sd1x' MODEL_TYPE=lora  # it's a LoRA
export BASE="config"
export DATALOADER_CONFIG="${BASE}/backends.json"
export TRAIN_BATCH_SIZE=2
export MAX_NUM_STEPS=2
export NUM_EPOCHS=0
export LEARNING_RATE=1e-3
export VALIDATION_PROMPT="a fox, #1"
export TRAINER_EXTRA_ARGS="--lora_rank=2"
export TRAINER_EXTRA_ARGS="${TRAINER_EXTRA_ARGS} --validation_num_inference_steps 1"
export TRAINER_EXTRA_ARGS+=" --validation_resolution=16x32"
"""


@pytest.fixture(autouse=True)
def data(elsewhere):
    write_folder(elsewhere / "datasets/fox", 2)
    write(elsewhere / "config/backends.json", json.dumps(BACKENDS))


def test_a_config_trains_with_simpletuners_defaults(imported, sd):
    config = {f"--{key}": one for key, one in SETTINGS.items()} | {"--pretrained_model_name_or_path": str(sd)}
    result = imported("config/config.json", config, "tracking.to=[]")
    result.has({"data.repeats": 2, "data.caption_prefix": "sks", "data.caption_lines": True, "data.max_aspect": 1})
    result.has({"model.lora.alpha": 2, "model.lora.dropout": 0.1, "data.caption_dropout": 0.1, "train.ema_decay": None})
    run = train_here(result.job)
    assert run.summary["steps"] == 2 and run.warnings == []


def test_its_three_syntaxes_give_one_job(imported):
    job = imported("config/config.json", SETTINGS).job
    assert job.model.path == "Lykon/dreamshaper-8" and job.validation.prompts == ["a fox, #1"]
    assert imported("config/config.env", ENV).job == job
    toml = "".join(f"{key} = {json.dumps(one)}\n" for key, one in SETTINGS.items())
    assert imported("config/config.toml", toml).job == job


def test_a_bucket_at_two_sizes_and_a_scaled_rate(imported, elsewhere):
    bucket = {"type": "aws", "aws_bucket_name": "pics", "aws_data_prefix": "a/", "aws_endpoint_url": "https://r2.test/"}
    bucket |= {"caption_strategy": "textfile", "resolution_type": "area"}
    write(elsewhere / "config/backends.json", json.dumps([bucket | {"resolution": size} for size in (1.0, 0.25)]))
    more = {
        "model_family": "flux",
        "num_processes": 2,
        "lr_scale": True,
        "optimizer_config": "weight_decay=0.1,eps=1e-7",
    }
    result = imported("config/config.json", SETTINGS | more | {"lr_scheduler": "cosine", "lr_warmup_steps": 9})
    result.has({"data.path": "s3://pics/a?endpoint_override=https://r2.test", "data.resolution": [1024, 512]})
    result.has({"train.batch_size": 4, "train.learning_rate": 4e-3, "train.timestep_shift": 3, "data.repeats": 2})
    result.has({"train.weight_decay": 0.1, "train.epsilon": 1e-7, "train.warmup_steps": 0})
    assert result.noted("changes_the_model")[0] == "lr_scheduler"  # its cosine is a wave


def test_captions_from_file_names_must_be_written(imported, elsewhere):
    write(elsewhere / "config/backends.json", json.dumps([{"id": "a", "instance_data_dir": "datasets/fox"}]))
    assert imported("config/config.json", SETTINGS).noted("to_do") == ["caption_strategy"]


@pytest.mark.parametrize(
    "more",
    [
        {"model_family": "ltxvideo"},
        {"model_family": "wan", "model_flavour": "vace-14b-2.1"},
        {"model_family": "sdxl", "model_flavour": "refiner"},
    ],
)
def test_what_cannot_be_trained_is_named(refused, more):
    assert "{}={}".format(*list(more.items())[-1]) in refused("config/config.json", SETTINGS | more)


@pytest.mark.parametrize(
    ("family", "flavour", "path"),
    [
        ("flux", "kontext", "black-forest-labs/FLUX.1-Kontext-dev"),
        ("flux2", "dev", "black-forest-labs/FLUX.2-dev"),
        ("qwen_image", "edit-v3", "Qwen/Qwen-Image-Edit-2511"),
    ],
)
def test_an_editor_gets_its_references_and_masks(imported, elsewhere, family, flavour, path):
    kinds = {"a": "reference_strict", "m": "mask", "b": "reference_loose", "stray": "mask"}
    others = [
        {"id": name, "dataset_type": "conditioning", "conditioning_type": kind, "instance_data_dir": f"/{name}"}
        for name, kind in kinds.items()
    ]
    backends = [*others, BACKENDS[0] | {"conditioning_data": ["a", "m", "b"]}]
    write(elsewhere / "config/backends.json", json.dumps(backends))
    config = SETTINGS | {"model_family": family, "model_flavour": flavour}
    result = imported("config/config.json", config | {"conditioning_multidataset_sampling": "combined"})
    result.has({"model.path": path, "data.references": ["/a", "/b"], "data.mask": "/m"})
    assert [key for key in result.noted("changes_the_model") if key.endswith(".id")] == ["datasets[3].id"]
    result = imported("config/config.json", config)
    assert result.job.data.references == ["/a"]
    assert "conditioning_multidataset_sampling" in result.noted("changes_the_model")


def test_lycoris_dora_and_a_rates_end(imported, elsewhere):
    more = {"lora_type": "lycoris", "lr_scheduler": "polynomial", "lr_end": 1e-4, "model_family": "krea2"}
    assert imported("config/config.json", SETTINGS | more).noted("to_do") == ["lycoris_config"]
    preset = {"target_module": ["Attention"], "module_algo_map": {"Attention": {"factor": 8}}}
    lycoris = {"algo": "lokr", "linear_dim": 100000, "linear_alpha": 1, "factor": 16, "apply_preset": preset}
    write(elsewhere / "config/lycoris_config.json", json.dumps(lycoris))
    result = imported("config/config.json", SETTINGS | more)
    result.has({"model.lora.type": "lokr", "model.lora.alpha": 16384, "model.lora.lokr_factor": 16})
    result.has({"train.lr_floor": 0.1, "model.lora.dropout": 0, "model.path": "krea/Krea-2-Raw"})
    assert "lycoris.apply_preset.module_algo_map.Attention.factor" in result.noted("changes_the_model")
    imported("config/config.json", SETTINGS | {"use_dora": True}).has({"model.lora.type": "dora"})


def test_a_caption_filter_is_listed(imported, elsewhere):
    write(elsewhere / "config/backends.json", json.dumps([BACKENDS[0], BACKENDS[2] | {"caption_filter_list": "f.txt"}]))
    assert "datasets[1].caption_filter_list" in imported("config/config.json", SETTINGS).noted("changes_the_model")
