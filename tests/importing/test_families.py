"""Chroma and ERNIE-Image, under each trainer's name for them."""

import pytest

from testing.helpers import write_folder
from testing.in_process import train_here

KOHYA = {"model_type": "chroma", "network_module": "networks.lora_flux", "apply_t5_attn_mask": True}
KOHYA |= {"model_prediction_type": "raw", "guidance_scale": 0, "caption_extension": ".txt"}


def of_ai_toolkit(arch):
    process = {"type": "sd_trainer", "model": {"arch": arch}, "network": {"linear": 4}}
    return {"job": "extension", "config": {"name": "a", "process": [process]}}


@pytest.mark.parametrize(
    "config",
    [
        KOHYA,
        *map(of_ai_toolkit, ("chroma", "ernie_image")),
        *({"model_family": name, "model_type": "lora"} for name in ("chroma", "ernie")),
        *({"model_type": name, "training_method": "LORA"} for name in ("CHROMA_1", "ERNIE")),
    ],
)
def test_it_is_a_flow_without_clip_or_guidance(imported, config):
    result = imported("a.json", config)
    assert result.job.train.timesteps != "auto" and result.job.train.timestep_shift != "auto"
    result.has({"model.method": "lora", "model.lora.text_encoder": False, "model.guidance": 1})


def test_kohyas_ranks_for_chroma_name_only_layers_that_it_has(imported, tiny, tmp_path):
    write_folder(tmp_path / "images", 2)
    given = (f"model.path={tiny('chroma')}", f"data.path={tmp_path / 'images'}", "data.resolution=16", "train.steps=1")
    result = imported("a.json", KOHYA | {"network_args": ["img_attn_dim=2"]}, *given, "tracking.to=[]")
    assert not result.noted("changes_the_model") and list(result.job.model.lora.rank_pattern.values()) == [2]
    assert train_here(result.job).summary["steps"] == 1
