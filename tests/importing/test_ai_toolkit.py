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
    assert result.noted("changes_the_model") == ["datasets[0].folder_path", "datasets[1].folder_path"]  # the dropout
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
        ({"model": {"arch": "wan22_14b:t2v"}}, "wan22_14b"),
        ({"network": {"type": "lokr"}}, "lokr"),
        ({"datasets": [{"folder_path": "a", "control_path": "b"}]}, "control_path"),
        ({"type": "slider"}, "type=slider"),
    ],
)
def test_what_cannot_be_trained_is_named(refused, sections, named):
    assert named in (said := refused("a.json", changed(**sections))) and "no job was written" in said


def test_accumulating_a_whole_epoch_is_listed(imported):
    result = imported("a.json", changed(train={"gradient_accumulation_steps": -1}))
    result.has({"train.batch_size": 1, "train.steps": 4})
    assert result.noted("changes_the_model")[0] == "train.gradient_accumulation_steps"
