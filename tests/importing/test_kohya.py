import re

import pytest
import torch

from orchestrator.job import Model
from orchestrator.models import catalog
from orchestrator.planning.empty import part_of
from testing import sizes
from testing.helpers import column, write, write_folder
from testing.in_process import train_here

CONFIG = """
[model_arguments]
pretrained_model_name_or_path = "{model}"
[additional_network_arguments]
network_module = "networks.lora"
network_dim = 2
network_args = ["conv_dim=2", "conv_alpha=1"]
[training_arguments]
dataset_config = "configs/dataset.toml"
sample_prompts = "/another/machine/prompts.txt"
max_train_epochs = 1
max_train_steps = 999
train_batch_size = 7
gradient_accumulation_steps = 2
save_every_n_epochs = 1
learning_rate = 1e-3
lr_scheduler = "cosine"
lr_warmup_steps = 0.5
text_encoder_lr = 1e-4
max_token_length = 150
multires_noise_iterations = 6
block_lr = 1
xformers = true
"""
DATASET = """
[general]
caption_extension = ".txt"
shuffle_caption = true
keep_tokens = 1
[[datasets]]
resolution = 16
batch_size = 2
  [[datasets.subsets]]
  image_dir = 'img\\2_dog'
  num_repeats = 2
  caption_prefix = "sks,"
  keep_tokens = 3
  [[datasets.subsets]]
  image_dir = "reg"
  is_reg = true
  class_tokens = "dog"
"""
LORA = 'pretrained_model_name_or_path = "a/b"\ntrain_data_dir = "img"\nnetwork_module = "networks.lora{}"\n'


def test_a_config_with_its_data_sets_and_prompts_trains(imported, elsewhere, sd):
    write_folder(elsewhere / "img/2_dog", 2)
    write_folder(elsewhere / "reg", 1)
    write(elsewhere / "configs/dataset.toml", DATASET)
    write(elsewhere / "configs/prompts.txt", "# none\na dog --n ugly, old --w 32 --h 16 --d 7 --s 1\n\na cat --s 1\n")
    result = imported("configs/lora.toml", CONFIG.format(model=sd), "tracking.to=[]")
    result.has({"train.batch_size": 4, "train.micro_batch_size": 2, "train.epochs": 1, "train.steps": None})
    result.has({"train.snapshot_every": 2, "train.warmup_steps": 1, "data.max_aspect": 1, "model.lora.alpha": 1})
    first = {"prompt": "a dog", "negative_prompt": "ugly, old", "width": 32, "height": 16, "seed": 7}
    result.has({"validation.prompts": [first, "a cat"], "model.lora.text_encoder": True})
    dog, reg = result.job.data.sets
    assert (dog.path, dog.keep_tags, reg.keep_tags) == (str(elsewhere / "img/2_dog"), 2, 1)
    assert (reg.regularization, reg.default_caption) == (True, "dog")
    changed = result.noted("changes_the_model")
    assert changed.index("block_lr") < changed.index("multires_noise_iterations")
    result.has({"model.lora.conv_rank": 2, "model.caption_tokens": 150, "train.text_encoder_learning_rate": 1e-4})
    assert {"xformers", "max_train_steps", "train_batch_size"} <= set(result.report["unneeded"])
    assert not result.report["to_do"]

    run = train_here(result.job.replace({"train.log_samples": True}))
    # The folder's name does not multiply num_repeats, and there are as many regularisation images.
    drawn = [one.partition("/")[0] for step in column(run, "samples") for one in step]
    assert sorted(drawn) == ["2_dog"] * 4 + ["reg"] * 4
    assert run.summary["steps"] == 2 and run.warnings == []


def test_only_folders_with_repeats_are_read_whatever_their_number(imported, elsewhere):
    for name in ("img/1000_sks dog", "img/02_cat", "img/unsorted", "reg/1_dog"):
        write_folder(elsewhere / name, 1)
    more = 'reg_data_dir = "reg"\nprior_loss_weight = 0.5\ncaption_extension = ".txt"\nresolution = "512,768"'
    result = imported("a.toml", LORA.format("") + more)
    sets = [(one.repeats, one.default_caption, one.regularization, one.weight) for one in result.job.data.sets]
    assert sets == [(2, "cat", False, 1), (1000, "sks dog", False, 1), (1, "dog", True, 0.5)]
    result.has({"train.steps": 1600, "train.learning_rate": 2e-6, "model.lora.rank": 4, "data.resolution": 624})


def test_each_gpu_adds_to_the_batch_and_advances_the_warm_up(imported):
    more = 'train_batch_size = 2\ngradient_accumulation_steps = 3\nlr_warmup_steps = 100\nlr_scheduler = "linear"'
    result = imported("a.toml", LORA.format("") + more, "--gpus", 4)
    result.has({"train.batch_size": 24, "train.micro_batch_size": 2, "train.warmup_steps": 25, "data.path": "./img"})
    assert result.noted("to_do") == ["train_data_dir"]


@pytest.mark.parametrize(
    ("more", "timesteps", "shift", "mean"),
    [
        ("", "uniform", 3, 0),
        ('timestep_sampling = "sigmoid"\ndiscrete_flow_shift = 5', "logit_normal", 1, 0),
        ('timestep_sampling = "shift"\ndiscrete_flow_shift = 3.1582', "logit_normal", 3.1582, 0),
        ('timestep_sampling = "flux_shift"', "logit_normal", "auto", 0),
        ('weighting_scheme = "logit_normal"\nlogit_mean = 0.5', "logit_normal", 3, -0.5),
    ],
)
def test_flux_keeps_its_noise_levels_and_guidance(imported, more, timesteps, shift, mean):
    result = imported("a.toml", LORA.format("_flux") + "min_snr_gamma = 5\n" + more)
    result.has({"train.timesteps": timesteps, "train.timestep_shift": shift, "train.logit_mean": mean})
    result.has({"model.guidance": 3.5, "train.min_snr_gamma": None, "model.lora.targets": ["all-linear"]})
    assert "model_prediction_type" in result.noted("changes_the_model")


@pytest.mark.parametrize(
    ("more", "expected", "differs"),
    [
        (
            'optimizer_type = "PagedAdamW8bit"\noptimizer_args = ["betas=(0.9, 0.99)", "weight_decay=0.1"]',
            {"train.optimizer": "adamw8bit", "train.betas": [0.9, 0.99], "train.weight_decay": 0.1},
            None,
        ),
        ('optimizer_type = "Adafactor"', {"train.weight_decay": 0}, "optimizer_args.relative_step"),
        ('optimizer_type = "DAdaptAdam"\nlearning_rate = 1.0', {"train.optimizer": "prodigy"}, "optimizer_type"),
        ('optimizer_type = "Lion"', {"train.optimizer": "adamw"}, "optimizer_type"),
        ('lr_scheduler = "cosine_with_restarts"', {"train.lr_schedule": "cosine_with_restarts"}, None),
        ('lr_scheduler = "cosine_with_restarts"\nlr_scheduler_num_cycles = 3', {"train.lr_cycles": 3}, None),
        ('lr_scheduler = "cosine_with_min_lr"\nlr_scheduler_min_lr_ratio = 0.1', {"train.lr_floor": 0.1}, None),
        ('lr_scheduler = "cosine"\nlr_scheduler_min_lr_ratio = 0.1', {"train.lr_floor": 0}, None),
        ('lr_scheduler = "cosine_with_min_lr"\nlr_scheduler_num_cycles = 3', {}, "lr_scheduler"),
        ("min_timestep = 100\nmax_timestep = 700", {"train.timestep_range": [0.1, 0.7]}, None),
        ("zero_terminal_snr = true\nv_parameterization = true", {"model.zero_terminal_snr": True}, None),
        ("zero_terminal_snr = true", {"model.zero_terminal_snr": False}, "zero_terminal_snr"),
        ("enable_bucket = true\nbucket_no_upscale = true", {"data.upscale": False}, None),
        ("alpha_mask = true", {"data.mask": "alpha", "data.missing_masks": "white"}, None),
        ('masked_loss = true\nconditioning_data_dir = "/m"', {"data.mask": "/m", "data.missing_masks": "skip"}, None),
        (
            "caption_tag_dropout_rate = 0.1\nkeep_tokens = 2",
            {"data.tag_dropout": 0.1, "data.keep_tags": 2},
            "caption_tag_dropout_rate",
        ),
    ],
)
def test_a_setting_is_the_same_or_is_listed(imported, more, expected, differs):
    result = imported("a.toml", LORA.format("") + "network_train_unet_only = true\n" + more)
    result.has(expected)
    assert result.noted("changes_the_model")[:1] == ([differs] if differs else [])


def test_a_dataset_config_alone_asks_for_the_model(imported):
    result = imported("dataset.toml", DATASET)
    assert "model.path" in result.report["to_do"][0]["reason"] and len(result.job.data.sets) == 2
    imported("dataset.toml", DATASET, "model.path=a/b").has({"model.path": "a/b", "train.micro_batch_size": 2})


GUI = {
    "LoRA_type": "Standard", "pretrained_model_name_or_path": "a/b", "sdxl": True, "train_data_dir": "img",
    "max_resolution": "1024,1024", "enable_bucket": True, "epoch": 10, "max_train_steps": "", "seed": "1234",
    "train_batch_size": 2, "optimizer": "AdamW8bit", "optimizer_args": '"weight_decay=0.05" betas=0.9,0.99',
    "learning_rate": 1e-4, "unet_lr": 3e-4, "text_encoder_lr": 0, "lr_scheduler": "cosine", "lr_warmup": 10,
    "network_dim": 32, "network_alpha": 16, "conv_dim": 1, "guidance_scale": 3.5, "caption_extension": ".txt",
    "noise_offset_type": "Multires", "noise_offset": 0.1, "multires_noise_iterations": 6, "reg_data_dir": "",
    "sample_prompts": "a fox --l 6\na cat --l 6", "sample_every_n_epochs": 2, "additional_parameters": "--flip_aug",
}  # fmt: skip


def test_the_guis_json(imported, elsewhere):
    write_folder(elsewhere / "img/10_fox", 3)
    result = imported("gui.json", GUI)
    result.has({"train.epochs": 10, "train.warmup_steps": 15, "validation.every": 30, "train.seed": 1234})
    result.has({"train.learning_rate": 3e-4, "model.lora.text_encoder": False, "train.betas": [0.9, 0.99]})
    result.has({"train.noise_offset": 0, "model.guidance": 1, "data.flip": True, "validation.guidance_scale": 6})
    assert result.noted("changes_the_model") == ["multires_noise_iterations"]


def test_another_adapter_is_refused_unless_a_plain_lora_is_asked_for(imported, refused):
    assert "LyCORIS/iA3" in (said := refused("a.json", other := GUI | {"LoRA_type": "LyCORIS/iA3"}))
    assert "model.method=lora" in said
    assert imported("a.json", other, "model.method=lora").noted("changes_the_model")[0] == "LoRA_type"
    assert "Lumina" in refused("a.toml", LORA.format("_lumina"))
    assert "boft" in refused("a.toml", 'network_module = "lycoris.kohya"\nnetwork_args = ["algo=boft"]')
    assert "textual inversion" in refused("a.toml", 'train_data_dir = "a"\ntoken_string = "zxc"')


def test_the_toml_that_the_gui_writes_is_a_config_file(imported, elsewhere):
    write(elsewhere / "prompt.txt", "a fox")
    result = imported(
        "a.toml", 'epoch = 9\ntrain_data_dir = "img"\nae = "ae.safetensors"\nsample_prompts = "prompt.txt"'
    )
    result.has({"model.guidance": 3.5, "validation.prompts": ["a fox"], "train.steps": 1600})
    dora = 'epoch = 9\nnetwork_module = "lycoris.kohya"\nnetwork_args = ["dora_wd=True"]'
    imported("a.toml", dora).has({"model.lora.type": "dora"})


@pytest.mark.parametrize("path", ["/home/axl/v1-5.safetensors", "/m/pixl.safetensors", "/m/sd3d.safetensors"])
def test_clip_skip_is_kept_whatever_the_path(imported, path):
    imported("a.toml", LORA.format("").replace("a/b", path) + "clip_skip = 2").has({"model.clip_skip": 2})


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("algo=loha", {"type": "loha", "conv_rank": 8, "conv_alpha": 2, "text_encoder": True}),
        (
            "algo=locon conv_dim=4 conv_alpha=1 preset=unet-only",
            {"conv_rank": 4, "conv_alpha": 1, "text_encoder": False},
        ),
        ("algo=lokr factor=8 preset=attn-mlp", {"type": "lokr", "lokr_factor": 8, "rank": 8, "conv_rank": None}),
        ("algo=lokr full_matrix=True", {"rank": 16384, "alpha": 16384, "conv_rank": 16384, "conv_alpha": 16384}),
    ],
)
def test_lycoris(imported, arguments, expected):
    config = f'network_module = "lycoris.kohya"\nnetwork_dim = 8\nnetwork_alpha = 2\nnetwork_args = {arguments.split()}'
    imported("a.toml", config).has({f"model.lora.{key}": one for key, one in expected.items()})


def test_the_guis_blank_cycles_are_its_epochs(imported):
    result = imported("a.json", GUI | {"lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": ""})
    result.has({"train.lr_schedule": "cosine_with_restarts", "train.lr_cycles": 10})


def test_only_sd3_has_a_rate_for_each_clip_and_prodigy_has_one_rate(imported):
    rates, key = "text_encoder_lr = [1e-5, 2e-5, 3e-5]\n", "train.text_encoder_learning_rate"
    imported("a.toml", LORA.format("_sd3") + rates).has({key: [1e-5, 2e-5]})
    imported("a.toml", LORA.format("_flux") + rates).has({key: 1e-5})
    imported("a.toml", LORA.format("") + rates + 'optimizer_type = "Prodigy"').has({key: None})


def ranks_of(lora, names):
    """Of the layers that are adapted. Each target must name one."""

    def first(patterns, name):
        return next((one for one in patterns if re.fullmatch(rf"(.*\.)?(?:{one})", name)), None)

    assert {first(lora.targets, name) for name in names} >= set(lora.targets)
    return {name: lora.rank_pattern.get(target, lora.rank) for name in names if (target := first(lora.targets, name))}


def layers_of(name, folder):
    family = catalog.identify(Model(path=str(sizes.configs(name, folder))))
    modules = part_of(family, family.denoiser_folder, torch.float32).named_modules()
    return [name for name, one in modules if isinstance(one, torch.nn.Linear | torch.nn.Conv2d)]


def test_block_dims_reach_sdxls_layers(imported, refused, tmp_path):
    dims, convs = ([*range(start, start + 23)] for start in (100, 200))
    dims[5] = 0
    arguments = [f"block_dims={str(dims)[1:-1]}", f"conv_block_dims={str(convs)[1:-1]}"]
    lora = imported("a.toml", LORA.format("") + f"network_args = {arguments}").job.model.lora
    ranks = ranks_of(lora, layers_of("sdxl", tmp_path / "sdxl"))
    expected = {
        "down_blocks.0.resnets.0.conv1": 202, "down_blocks.0.downsamplers.0.conv": 204,
        "down_blocks.1.attentions.0.proj_in": None, "down_blocks.1.attentions.1.proj_in": 106,
        "mid_block.attentions.0.proj_in": 111, "mid_block.resnets.1.time_emb_proj": 112,
        "up_blocks.0.upsamplers.0.conv": 215, "up_blocks.2.resnets.2.conv_shortcut": 121, "conv_in": None,
    }  # fmt: skip
    assert {name: ranks.get(name) for name in expected} == expected
    assert "25 numbers" in refused("a.toml", LORA.format("") + 'network_args = ["block_dims=1,2"]')


def test_fluxs_kinds_of_layer_and_blocks(imported, tiny):
    arguments = ["img_attn_dim=8", "txt_mlp_dim=0", "train_single_block_indices=none", "train_double_block_indices=0"]
    lora = imported("a.toml", LORA.format("_flux") + f"network_args = {arguments}").job.model.lora
    denoiser = part_of(catalog.identify(Model(path=str(tiny("flux")))), "transformer", torch.float32)
    ranks = ranks_of(lora, [name for name, one in denoiser.named_modules() if isinstance(one, torch.nn.Linear)])
    assert all(name.startswith("transformer_blocks.0.") and "ff_context" not in name for name in ranks)
    assert [ranks[f"transformer_blocks.0.attn.{name}"] for name in ("to_q", "to_out.0", "add_q_proj")] == [8, 8, 4]


@pytest.mark.parametrize(
    ("caption", "wildcard", "is_noted"), [("a\nb", "false", True), ("a\n\n", "false", False), ("a\nb", "true", False)]
)
def test_a_captions_second_line_is_listed(imported, elsewhere, caption, wildcard, is_noted):
    write(elsewhere / "img/1_a/b.txt", caption)
    result = imported("a.toml", LORA.format("") + f'caption_extension = ".txt"\nenable_wildcard = {wildcard}')
    assert ("train_data_dir" in result.noted("changes_the_model")) == is_noted


COUNTED = LORA.format("") + (
    'max_train_epochs = 4\nlr_scheduler = "cosine"\nlr_warmup_steps = 0.1\nsave_every_n_epochs = 1\n'
    'caption_extension = ".txt"\ntrain_batch_size = 2\n'
)


@pytest.mark.parametrize(
    ("overrides", "warmup", "epoch"),
    [([], 8, 20), (["train.steps=50"], 5, 20), (["train.epochs=40", "train.batch_size=5"], 32, 8)],
)
def test_overrides_count(imported, elsewhere, overrides, warmup, epoch):
    write_folder(elsewhere / "moved/10_dog", 4)
    result = imported("a.toml", COUNTED, f"data.path={elsewhere}/moved", *overrides)
    result.has({"train.warmup_steps": warmup, "train.snapshot_every": epoch})
    assert not result.report["to_do"]


def test_a_path_that_replaces_several_data_sets_is_listed(imported, elsewhere):
    for name in ("img/10_dog", "reg/1_dog", "flat"):
        write_folder(elsewhere / name, 4)
    result = imported("a.toml", COUNTED + 'reg_data_dir = "reg"', f"data.path={elsewhere}/flat")
    result.has({"train.snapshot_every": 2, "data.repeats": 1, "data.path": f"{elsewhere}/flat"})
    reasons = " ".join(one["reason"] for one in result.report["changes_the_model"])
    assert "repeats and class tokens" in reasons and "left out: regularization" in reasons
