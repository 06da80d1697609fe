import pytest
import yaml

from testing.helpers import write_folder
from testing.in_process import train_here

CONFIG = """---
job: extension
config:
  name: "my_fox"
  process:
    - type: 'sd_trainer'
      trigger_word: "p3r5on"
      device: cuda:0
      network: {type: "lora", linear: 2, linear_alpha: 1}
      save: {dtype: float16, save_every: 2}
      datasets:
        - folder_path: "datasets/[name]"
          caption_ext: "txt"
          caption_dropout_rate: 0.05
          resolution: [ 16, 32 ]
        - {folder_path: "datasets/people", is_reg: true, resolution: [16, 32]}
      train:
        batch_size: 1
        steps: 4
        gradient_accumulation_steps: 2
        noise_scheduler: "flowmatch"
        lr: 1e-3
        reg_weight: 0.5
        ema_config: {use_ema: true, ema_decay: 0.99}
      model: {name_or_path: "MODEL", is_flux: true}
      sample:
        sample_every: 4
        width: 16
        height: 16
        prompts: ["[trigger] reads", "no: 007 --m 0.5"]
        neg: ""
        seed: 42
        walk_seed: true
        sample_steps: 1
meta: {name: "[name]", version: '1.0'}
"""


def changed(**sections):
    config = yaml.safe_load(CONFIG)
    process = config["config"]["process"][0]
    process |= {name: process[name] | one if name == "train" else one for name, one in sections.items()}
    return config


def test_a_flux_config_trains(imported, elsewhere, tiny):
    write_folder(elsewhere / "datasets/my_fox", 2)
    write_folder(elsewhere / "datasets/people", 1)
    result = imported("config/fox.yml", CONFIG.replace("MODEL", str(tiny("flux"))), "tracking.to=[]")
    result.has({"train.steps": 2, "train.batch_size": 2, "train.snapshot_every": 1, "validation.every": 2})
    result.has({"model.lora.alpha": 2, "train.timestep_shift": 1, "train.epsilon": 1e-6, "data.resolution": [32, 16]})
    second = {"prompt": "no: 007", "seed": 43, "lora_strength": 0.5}
    result.has({"validation.prompts": [{"prompt": "p3r5on reads", "seed": 42}, second], "train.ema_decay": 0.99})
    sets = [(one.trigger_word, one.repeats, one.weight) for one in result.job.data.sets]
    assert sets == [("p3r5on", 2, 1), (None, 2, 0.5)]
    assert [one.caption_dropout for one in result.job.data.sets] == [0.05, 0] and not result.noted("changes_the_model")
    run = train_here(result.job)
    assert run.summary["steps"] == 2 and run.warnings == []


def test_the_newer_accumulation_leaves_the_steps_alone(imported):
    train = {"gradient_accumulation_steps": 1, "gradient_accumulation": 3, "batch_size": 2}
    imported("a.json", changed(train=train), "--gpus", 2).has({"train.steps": 4, "train.batch_size": 12})


def test_a_unet_keeps_its_alpha_and_mirrored_copies_count_as_repeats(imported):
    datasets = [{"folder_path": "a", "flip_x": True, "num_repeats": 3}]
    config = changed(model={"name_or_path": "a/b", "arch": "sdxl"}, network={"linear": 8}, datasets=datasets)
    result = imported("a.json", config)
    result.has({"model.lora.alpha": 1, "data.repeats": 6, "data.flip": True, "train.timestep_shift": "auto"})


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ({"model": {"arch": "ltx2"}}, "ltx2"),
        ({"network": {"type": "lorm"}}, "lorm"),
        ({"model": {"arch": "krea2", "model_kwargs": {"edit": True}}}, "Krea 2 as an editor"),
        ({"datasets": [{"folder_path": "a", "control_path": "b"}]}, "control_path"),
        ({"type": "slider"}, "type=slider"),
    ],
)
def test_what_cannot_be_trained_is_named(refused, sections, named):
    assert named in (said := refused("a.json", changed(**sections))) and "no job was written" in said


def test_an_edit_with_masks_trains(imported, elsewhere, tiny):
    for name in ("after", "before", "masks"):
        write_folder(elsewhere / name, 2)
    datasets = [{"folder_path": "after", "control_path": "before", "mask_path": "masks", "resolution": 16}]
    sample = {"prompts": ["redder --ctrl_img before/000.png", "of nothing"], "sample_steps": 1}
    model = {"arch": "flux_kontext", "name_or_path": str(tiny("flux-kontext"))}
    result = imported(
        "a.json", changed(model=model, datasets=datasets, sample=sample, train={"steps": 2}), "tracking.to=[]"
    )
    result.has({"data.references": [f"{elsewhere}/before"], "data.mask": f"{elsewhere}/masks"})
    result.has({"validation.prompts": [{"prompt": "redder", "references": [f"{elsewhere}/before/000.png"]}]})
    assert result.noted("changes_the_model") == ["datasets[0].mask_path"] and result.job.data.missing_masks == "white"
    run = train_here(result.job)
    assert run.summary["samples"] == 2 and run.warnings == []


def test_numbered_references_overrule_the_list_and_an_editor_asks_for_some(imported):
    model, dataset = {"arch": "qwen_image_edit_plus", "name_or_path": "a/b"}, {"folder_path": "/a"}
    for more, expected in (({}, ["/b", "/c"]), ({"control_path_1": "/d", "control_path_3": "/e"}, ["/d", "/e"])):
        config = changed(model=model, datasets=[dataset | {"control_path": ["/b", "/c"]} | more])
        imported("a.json", config).has({"data.references": expected})
    assert "Set data.references" in imported("a.json", changed(model=model, datasets=[dataset])).text


@pytest.mark.parametrize("arch", ["qwen_image", "qwen_image_edit", "flux_kontext"])
def test_a_single_file_is_read_and_an_editors_needs_its_config(imported, arch):
    text = imported("a.json", changed(model={"arch": arch, "name_or_path": "/m.safetensors"})).text
    assert "is not read" not in text and ("model.config" in text) == (arch != "qwen_image")


def test_each_data_set_keeps_its_own_options(imported):
    own = {"resolution": [256], "random_crop": True, "flip_x": True, "token_dropout_rate": 0.2, "keep_tokens": 1}
    job = imported("a.json", changed(datasets=[{"folder_path": "a"}, {"folder_path": "b"} | own])).job
    found = [(one.resolution, one.crop, one.flip, one.tag_dropout, one.keep_tags) for one in job.data.sets]
    assert found == [(512, "center", False, 0, 0), (256, "random", True, 0.2, 1)]


def test_lokr_is_whole_unless_told_otherwise(imported):
    network = {"type": "lokr", "linear": 8, "lokr_factor": 4}
    result = imported("a.json", changed(network=network))
    result.has({"model.lora.type": "lokr", "model.lora.rank": 16384, "model.lora.alpha": 16384})
    result = imported("a.json", changed(network=network | {"lokr_full_rank": False}))
    result.has({"model.lora.rank": 8, "model.lora.lokr_factor": 4})


@pytest.mark.parametrize(("kind", "bounds"), [("linear", [0.5, 0.841]), ("sigmoid", [0.5, 0.7308])])
def test_denoising_steps_count_from_the_noisiest(imported, kind, bounds):
    train = {"timestep_type": kind, "min_denoising_steps": 159, "max_denoising_steps": 499, "unet_lr": 5e-3}
    imported("a.json", changed(train=train)).has({"train.timestep_range": bounds, "train.learning_rate": 1e-3})


def test_accumulating_a_whole_epoch_is_listed(imported):
    result = imported("a.json", changed(train={"gradient_accumulation_steps": -1}))
    result.has({"train.batch_size": 1, "train.steps": 4})
    assert result.noted("changes_the_model")[0] == "train.gradient_accumulation_steps"
