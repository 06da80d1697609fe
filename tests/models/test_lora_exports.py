"""A LoRA's exports change the same weights by the same amounts in stock diffusers, and when they are read back."""

import json
import re

import diffusers
import pytest
import torch
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from safetensors.torch import load_file

from orchestrator import JobError
from orchestrator.models import catalog, export, modelspec, trainable
from orchestrator.models.io import adapters, kohya
from orchestrator.models.io.parts import LORA_FILE
from orchestrator.models.method import method_of
from testing.helpers import command_here
from testing.in_process import train_here
from testing.pipelines import FAMILIES, job_of, stock
from tests.models.loras import ALPHA, RANK, change, changes_in, drawn, family_of, part_of

SETTINGS = ("model.method=lora", f"model.lora={{rank: {RANK}, alpha: {ALPHA}}}")
# Every layer outside the blocks and of the first blocks; and only some of a fused layer.
EVERY, SOME = r"(?!(up_blocks|mid_block|transformer_blocks\.[1-9])).*", r"transformer_blocks\.0\.attn.*\.to_[kv]"
DOUBLE, ATTENTION, OUTSIDE = r"transformer_blocks\..*", r".*\.attn\..*", "(?!.*transformer_blocks).*"


def exported(base, pattern, format, folder, clips=True):
    """The file for random adapters on the layers that match, and the change that they stand for."""
    family, weights, wanted = family_of(base), {}, {}
    patterns = {family.denoiser_folder: pattern} | dict.fromkeys(family.clip_parts if clips else (), r".*\.0\..*_proj")
    for part, own in patterns.items():
        for seed, (name, layer) in enumerate(adapters.layers_of(part_of(base, part)).items()):
            if re.fullmatch(own, name):
                down, up = drawn(layer.weight.shape, seed)
                weights |= {f"{part}.{name}.lora_A.default.weight": down, f"{part}.{name}.lora_B.default.weight": up}
                wanted[f"{part}.{name}"] = change(down, up)
    method_of(family, job_of(base, "data", "run", *SETTINGS).model).export(weights, format, 16, folder)
    return folder / (export.KOHYA_FILE if format == "kohya" else LORA_FILE), wanted


def loaded_by(pipeline, file):
    """The changes that diffusers makes for the file."""
    pipeline.load_lora_weights(file.parent, weight_name=file.name, adapter_name="one")
    parts = {part: one for part, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}
    layers = {name: one for name, one in torch.nn.ModuleDict(parts).named_modules() if isinstance(one, LoraLayer)}
    found = {name: layer.get_delta_weight("one").detach().flatten(1) for name, layer in layers.items()}
    pipeline.unload_lora_weights()
    return {name: one for name, one in found.items() if one.any()}


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "pixart-sigma"])
def test_every_kind_of_layer_loads_in_diffusers_and_here(tiny, tmp_path, name):
    pipeline = stock(base := tiny(name))
    for format in ("diffusers", "kohya") if hasattr(pipeline, "load_lora_weights") else ("kohya",):
        file, wanted = exported(base, EVERY, format, tmp_path)
        torch.testing.assert_close(changes_in(base, file), wanted)
        if name in ("flux3-klein", "chroma") and format == "kohya":  # diffusers does not know all of ComfyUI's names
            file, wanted = exported(base, r".*blocks\..*", format, tmp_path)
        if hasattr(pipeline, "load_lora_weights"):
            torch.testing.assert_close(loaded_by(pipeline, file), wanted)


@pytest.mark.parametrize(
    ("name", "pattern", "clips", "stem", "alpha"),
    [
        ("flux", ATTENTION, True, "lora_transformer_single_transformer_blocks_0_attn_to_v", ALPHA),
        ("flux", f"{SOME}|{OUTSIDE}", False, "lora_transformer_norm_out_linear", ALPHA),
        ("flux", EVERY, False, "transformer.single_transformer_blocks.0.proj_mlp", RANK),
        ("flux", DOUBLE, True, "lora_unet_double_blocks_0_txt_mod_lin", ALPHA),
        ("flux", f"{SOME}|.*ff.net.2", True, "lora_unet_double_blocks_0_img_attn_qkv", 3 * ALPHA),
        ("flux", "single.*", True, "transformer.single_transformer_blocks.0.proj_mlp", None),
        ("flux2-klein", f"(single_)?{DOUBLE}", False, "lora_unet_single_blocks_0_linear1", ALPHA),
        ("flux2-klein", SOME, False, "lora_unet_double_blocks_0_img_attn_qkv", 3 * ALPHA),
        ("flux2-klein", "(x|context|.*timestep)_embedder.*|proj_out", False, "lora_unet_final_layer_linear", ALPHA),
        ("flux2-klein", f"{SOME}|.*_modulation.*", False, "diffusion_model.single_stream_modulation.lin", None),
        ("flux2-klein", "norm_out.*|.*_modulation.*", False, "lora_unet_single_stream_modulation_lin", None),
    ],
)
def test_flux_has_kohyas_tensors_wherever_diffusers_reads_them(tiny, tmp_path, name, pattern, clips, stem, alpha):
    file, wanted = exported(tiny(name), pattern, "kohya", tmp_path, clips)
    tensors = load_file(file)
    endings = {key.removeprefix(f"{stem}.") for key in tensors if key.startswith(f"{stem}.")}
    assert endings == ({"lora_down.weight", "lora_up.weight", "alpha"} if alpha else {"lora_A.weight", "lora_B.weight"})
    assert tensors.get(f"{stem}.alpha") == alpha
    torch.testing.assert_close(loaded_by(stock(tiny(name)), file), wanted)
    torch.testing.assert_close(changes_in(tiny(name), file), wanted)


@pytest.mark.parametrize("layers", [{"attn.to_q": 3072, "attn.to_v": 3072, "proj_mlp": 12288}, {"proj_mlp": 12288}])
def test_with_a_clip_single_blocks_of_the_published_width_are_fused(tiny, tmp_path, layers):
    own = {
        f"single_transformer_blocks.37.{name}": adapters.Adapter(*drawn((rows, 3072), seed), ALPHA)
        for seed, (name, rows) in enumerate(layers.items())
    }
    clip = {"encoder.layers.0.self_attn.out_proj": adapters.Adapter(*drawn((8, 8)), ALPHA)}
    kohya.write(family_of(tiny("flux")), {"transformer": own, "text_encoder": clip}, tmp_path / "lora.safetensors")
    tensors = load_file(tmp_path / "lora.safetensors")
    assert tensors["lora_unet_single_blocks_37_linear1.lora_up.weight"].shape == (7 * 3072, 4 * RANK)
    state = diffusers.FluxPipeline.lora_state_dict(tensors)
    assert sum("lora_B" in key and bool(one.any()) for key, one in state.items()) == len(own)
    for name, (down, up, _) in own.items():
        found = state[f"transformer.{name}.lora_B.weight"] @ state[f"transformer.{name}.lora_A.weight"][:, :8]
        torch.testing.assert_close(found, change(down[:, :8], up))


def test_a_trained_flux_lora_is_the_same_from_both_formats(tiny, photos, tmp_path):
    file = tmp_path / "lora.safetensors"
    targets = 'model.lora.targets=["transformer_blocks.0.attn.to_[qv]", ff.net.2]'
    run = train_here(job_of(tiny("flux"), photos, tmp_path / "run", *SETTINGS, targets, "train.steps=1"))
    assert command_here("export", run.path, "--format", "kohya", "--to", file) == 0
    wanted = loaded_by(pipeline := stock(tiny("flux")), tmp_path / "run/model" / LORA_FILE)
    assert len(wanted) == 3
    torch.testing.assert_close(loaded_by(pipeline, file), wanted, atol=1e-9, rtol=1e-4)


def test_a_fused_export_starts_a_lora_of_the_rank_that_it_was_trained_at(tiny, tmp_path):
    file, wanted = exported(base := tiny("flux2-klein"), SOME, "kohya", tmp_path)
    model = job_of(base, "data", "run", *SETTINGS, f"model.lora.init={file}", f"model.lora.targets=['{SOME}']").model
    layers = trainable.load(family_of(base), model, torch.float32, 0).named_modules()
    found = {name: one.get_delta_weight("default") for name, one in layers if isinstance(one, LoraLayer)}
    torch.testing.assert_close(found, wanted)


def test_a_depthwise_convolution_is_no_target(tiny):
    def adapted(targets):
        model = job_of(tiny("sana"), "data", "run", *SETTINGS, f"model.lora.targets={targets}").model
        names = trainable.trainable_parameters(trainable.load(family_of(tiny("sana")), model, torch.float32, 0))
        return {name.split(".")[-4] for name in names}

    assert adapted("ff.conv.*") == {"conv_inverted", "conv_point"}
    with pytest.raises(JobError, match="no layer is called 'conv_depth'"):
        adapted("conv_depth")


@pytest.mark.parametrize(
    ("name", "version", "architecture", "prediction"),
    [
        ("sd", "sd_v1", "stable-diffusion-v1", "epsilon"),
        ("sdxl", "sdxl_base_v1-0", "stable-diffusion-xl-v1-base", "epsilon"),
        ("flux", "flux1", "flux-1-dev", None),
        ("flux-kontext", "flux1", "flux-1-dev", None),
        ("sd3", "stable_diffusion_3", "stable-diffusion-3", None),
    ],
)
def test_a_kohya_file_names_its_base(tiny, tmp_path, name, version, architecture, prediction):
    with safe_open(exported(tiny(name), ".*to_q", "kohya", tmp_path)[0], "pt") as file:
        notes = file.metadata()
    assert (notes["ss_base_model_version"], notes["ss_v2"], notes["ss_network_dim"]) == (version, "False", str(RANK))
    assert (notes["modelspec.architecture"], notes["modelspec.resolution"]) == (f"{architecture}/lora", "16x16")
    assert notes.get("modelspec.prediction_type") == prediction


def test_stable_diffusion_2_is_told_by_its_text_width(sd):
    family = catalog.identify(job_of(sd, "data", "run", "model.prediction=v_prediction").model)
    family.denoiser_config = family.denoiser_config | {"cross_attention_dim": 1024}
    notes = modelspec.notes(family, 768)
    keys = ("ss_v2", "ss_base_model_version", "modelspec.architecture", "modelspec.prediction_type")
    assert [notes[key] for key in keys] == ["True", "sd_v2_v", "stable-diffusion-v2-768-v/lora", "v"]


def test_a_kohya_file_notes_the_jobs_ranks_where_they_differ_by_layer(least_sd, photos, tmp_path):
    sizes = "model.lora={type: loha, rank: 8, alpha: 4, conv_rank: 2, conv_alpha: 1}"
    run = train_here(job_of(least_sd, photos, tmp_path / "run", sizes, "train.steps=1"))
    with safe_open(run.export(tmp_path / "loha.safetensors", "kohya"), "pt") as file:
        notes = file.metadata()
    assert (notes["ss_network_dim"], notes["ss_network_alpha"]) == ("8", "4.0")
    assert json.loads(notes["ss_network_args"]) == {"algo": "loha", "conv_dim": "2", "conv_alpha": "1.0"}
