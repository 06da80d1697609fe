"""Wan's exports in stock diffusers and under ComfyUI's rules, and others' LoRAs and single files."""

import re

import diffusers
import pytest
import torch
from safetensors.torch import load_file

from orchestrator import JobError
from orchestrator.job import Model
from orchestrator.models import catalog, export, suitability, trainable
from orchestrator.models.io import adapters, wan_files
from orchestrator.models.method import method_of
from testing.helpers import picture
from testing.video_pipelines import SIZE, call, stock_pipeline
from tests.models import comfyui, loras
from tests.models.loras import TYPES, as_if_trained, merged_by_peft, merged_from, part_of, saved, weights_of
from tests.models.test_lora_comfyui import PATTERNS, in_comfyui
from tests.models.test_single_files import renamed

ORIGINAL = (
    *comfyui.RULES["Wan"].renames,
    (r"^scale_shift_table", "head.modulation"),
    ("scale_shift_table", "modulation"),
    (r"^condition_embedder\.image_embedder\.norm1", "img_emb.proj.0"),
    (r"^condition_embedder\.image_embedder\.norm2", "img_emb.proj.4"),
    ("norm2", "norm3"),
    ("norm_added_k", "norm_k_img"),
)


@pytest.mark.parametrize("kind", TYPES)
def test_comfyui_and_our_reader_make_the_trained_weights_in_every_layer(tiny, tmp_path, kind):
    model = as_if_trained(base := tiny("wan-i2v"), type=kind, targets=[".*"], **PATTERNS)
    found, unloaded, file = in_comfyui(base, model, tmp_path)
    assert not unloaded and len(found) == len(adapters.layers_of(part_of(base, "transformer"))) == 32
    torch.testing.assert_close(found, wanted := merged_by_peft(model))
    torch.testing.assert_close(merged_from(base, file), wanted)


@pytest.mark.parametrize(
    ("format", "lora"),
    [("diffusers", {}), ("kohya", {}), ("kohya", PATTERNS), ("diffusers", {"type": "dora"})],
    ids=str,
)
def test_stock_diffusers_loads_a_lora(tiny, tmp_path, format, lora):
    model = as_if_trained(base := tiny("wan-i2v"), **lora)
    model.method.export(weights_of(model), format, 16, tmp_path)
    pipeline = diffusers.WanPipeline(None, None, None, None, loras.family_of(base).load("transformer", torch.float32))
    pipeline.load_lora_weights(tmp_path, weight_name=next(tmp_path.iterdir()).name)
    wanted = merged_by_peft(model)
    assert len(wanted) == 2 * 12  # both attentions, CLIP's keys and values, the feed-forward
    torch.testing.assert_close(merged_by_peft({"transformer": pipeline.transformer}), wanted)


@pytest.mark.parametrize("name", ["wan-i2v", "wan-5b"])
def test_a_full_export_is_the_stock_pipeline_of_its_task(tiny, tmp_path, name):
    settings = Model(path=str(tiny(name)), method="full", task="image_to_video")
    family = catalog.identify(settings)
    weights = {key: 1.1 * one for key, one in weights_of(trainable.load(family, settings, torch.float32, 0)).items()}
    method_of(family, settings).export(weights, "diffusers", 16, tmp_path)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert type(pipeline) is diffusers.WanImageToVideoPipeline
    with stock_pipeline(tiny(name), True) as base:
        export.assign(dict(base.transformer.named_parameters("transformer")), weights)
        torch.testing.assert_close(*(call(one, picture(0, SIZE), num_frames=1) for one in (pipeline, base)))


@pytest.mark.parametrize(
    ("stem", "names", "alpha"),
    [
        ("lora_unet_blocks_1_cross_attn_o", (".lora_down.weight", ".lora_up.weight"), 3.0),  # musubi-tuner
        ("diffusion_model.blocks.1.cross_attn.o", (".lora_A.weight", ".lora_B.weight"), None),  # diffusion-pipe
        ("blocks.1.cross_attn.o", (".lora_A.default.weight", ".lora_B.default.weight"), None),  # DiffSynth
    ],
)
def test_other_trainers_loras_are_read(tiny, tmp_path, stem, names, alpha):
    file = saved(tmp_path / "a.safetensors", loras.keyed(stem, *(pair := loras.drawn((24, 24))), names, alpha))
    wanted = {"transformer.blocks.1.attn2.to_out.0": loras.change(*pair, alpha or loras.RANK)}
    torch.testing.assert_close(loras.changes_in(tiny("wan-t2v"), file), wanted)


@pytest.fixture(scope="module")
def single(tiny, tmp_path_factory):
    tensors = renamed(part_of(tiny("wan-i2v"), "transformer"), "model.diffusion_model.", ORIGINAL)
    return saved(tmp_path_factory.mktemp("single") / "wan.safetensors", tensors)


def test_a_single_file_loads_as_its_folder_does(tiny, single):
    family = catalog.identify(Model(path=str(single), config=str(tiny("wan-i2v"))))
    assert set(family.parts.replaced) == {"transformer"}
    ours, theirs = (one.load("transformer", torch.bfloat16) for one in (family, loras.family_of(tiny("wan-i2v"))))
    for tensors in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers):
        torch.testing.assert_close(dict(tensors(ours)), dict(tensors(theirs)), rtol=0, atol=0)


def test_a_single_file_that_would_lose_layers_or_is_ambiguous_is_refused(tiny, single, tmp_path):
    settings = Model(path=str(single), config=str(tiny("wan22-i2v")), expert="high_noise")
    assert "attends to CLIP" in next(suitability.in_configs(catalog.identify(settings), settings))[0]
    with pytest.raises(JobError, match=r"2\.1 or an expert of 2\.2\. Set model\.config"):
        catalog.identify(Model(path=str(single)))
    for name in ("vace_blocks.0.after_proj.bias", "img_emb.emb_pos", "blocks.0.audio_cross_attn.q.bias"):
        file = saved(tmp_path / "other.safetensors", load_file(single) | {name: torch.zeros(1)})
        with pytest.raises(JobError, match=f"further inputs.* it has {re.escape(name)}"):
            catalog.identify(Model(path=str(file), config=str(tiny("wan-i2v"))))


@pytest.mark.parametrize(
    ("shape", "more", "repository"),
    [
        ([1536, 16], {}, "Wan2.1-T2V-1.3B"),
        ([5120, 36], {"img_emb.proj.0.bias": {}}, "Wan2.1-I2V-14B-480P"),
        ([5120, 36], {"scaled_fp8": {}}, "Wan2.2-I2V-A14B"),
        ([3072, 48], {}, "Wan2.2-TI2V-5B"),
    ],
)
def test_a_single_files_sizes_name_its_configs(shape, more, repository):
    header = {"patch_embedding.weight": {"shape": [*shape, 1, 2, 2]}} | more
    assert wan_files.layout(header, "it")[1] == f"Wan-AI/{repository}-Diffusers"
