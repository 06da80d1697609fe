"""Single-file checkpoints, written here under the original models' tensor names, load as the models they came from."""

import json
import re
import shutil

import pytest
import torch
from diffusers import FluxTransformer2DModel
from safetensors.torch import load_file, save_file

from orchestrator import JobError
from orchestrator.job import Model
from orchestrator.models import catalog, suitability
from testing.helpers import assert_within_rounding, write
from testing.in_process import train_here
from testing.pipelines import job_of, stock


def renamed(module, prefix, rules):
    tensors = {}
    for name, tensor in module.state_dict().items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        tensors[prefix + name] = tensor
    return tensors


def fused(tensors, parts, into):
    for name in [name for name in tensors if parts[0] in name]:
        tensors[name.replace(parts[0], into)] = torch.cat([tensors.pop(name.replace(parts[0], one)) for one in parts])


def unet_of(unet):
    """For two levels of one layer each."""
    inside = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
    inside |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
    index = {"resnets": 0, "attentions": 1}
    rules = [
        (rf"(resnets\.\d)\.({'|'.join(inside)})", lambda m: f"{m[1]}.{inside[m[2]]}"),
        (r"down_blocks\.0\.downsamplers\.0\.conv", "input_blocks.2.0.op"),
        (r"down_blocks\.(\d)\.(\w+)\.0", lambda m: f"input_blocks.{2 * int(m[1]) + 1}.{index[m[2]]}"),
        (r"up_blocks\.0\.upsamplers\.0", f"output_blocks.1.{1 + hasattr(unet.up_blocks[0], 'attentions')}"),
        (r"up_blocks\.(\d)\.(\w+)\.(\d)", lambda m: f"output_blocks.{2 * int(m[1]) + int(m[3])}.{index[m[2]]}"),
        (r"mid_block\.(\w+)\.(\d)", lambda m: f"middle_block.{index[m[1]] + 2 * int(m[2])}"),
        (r"^time_embedding\.linear_(\d)", lambda m: f"time_embed.{2 * int(m[1]) - 2}"),
        (r"^add_embedding\.linear_(\d)", lambda m: f"label_emb.0.{2 * int(m[1]) - 2}"),
        *{"^conv_in": "input_blocks.0.0", "^conv_norm_out": "out.0", "^conv_out": "out.2"}.items(),
    ]
    return renamed(unet, "model.diffusion_model.", rules)


def vae_of(vae, prefix="first_stage_model."):
    rules = [
        (r"down_blocks\.(\d)", r"down.\1"),
        (r"up_blocks\.(\d)", lambda m: f"up.{1 - int(m[1])}"),
        (r"(down|up)samplers\.0", r"\1sample"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        *{"resnets": "block", r"mid_block\.attentions\.0": "mid.attn_1", "group_norm": "norm"}.items(),
        *{r"to_out\.0": "proj_out", "to_([qkv])": r"\1", "conv_norm_out": "norm_out"}.items(),
    ]
    tensors = renamed(vae, prefix, rules)
    return {name: one[..., None, None] if "attn_1" in name and one.ndim == 2 else one for name, one in tensors.items()}


def clip_of(clip, prefix):
    return renamed(clip, f"{prefix}.transformer.text_model.", [("^text_model.", "")])


def open_clip_of(clip):
    rules = {"^text_model.": "", "encoder.layers": "transformer.resblocks", "layer_norm(\\d)": r"ln_\1"}
    rules |= {"self_attn": "attn", "fc1": "c_fc", "fc2": "c_proj", "final_layer_norm": "ln_final"}
    rules |= {"embeddings.position_embedding.weight": "positional_embedding", "embeddings.token": "token"}
    tensors = renamed(clip, prefix := "conditioner.embedders.1.model.", rules.items())
    fused(tensors, ("q_proj.", "k_proj.", "v_proj."), "in_proj_")
    tensors[f"{prefix}text_projection"] = tensors.pop(f"{prefix}text_projection.weight").T
    return tensors


def saved(path, tensors):
    save_file({name: one.contiguous() for name, one in tensors.items()}, path)
    return path


def configs_of(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_a_stable_diffusion_file_trains_as_its_folder_does_and_exports_whole(tiny, photos, tmp_path, name):
    pipeline = stock(tiny(name))
    tensors = unet_of(pipeline.unet) | vae_of(pipeline.vae)
    tensors |= clip_of(pipeline.text_encoder, "cond_stage_model" if name == "sd" else "conditioner.embedders.0")
    tensors |= open_clip_of(pipeline.text_encoder_2) | {"v_pred": torch.zeros(0)} if name == "sdxl" else {}
    settings = ("model.method=full", "train.steps=2")
    config = f"model.config={configs_of(tiny(name), tmp_path / 'configs')}"
    job = job_of(saved(tmp_path / "my model.safetensors", tensors), photos, tmp_path / "run", *settings, config)
    train_here(job.replace({"train.steps": 1}))
    prediction = "v_prediction" if name == "sdxl" else "epsilon"
    reference = train_here(job_of(tiny(name), photos, tmp_path / "folder", *settings, f"model.prediction={prediction}"))
    assert_within_rounding(train_here(job), reference)
    exported = stock(tmp_path / "run/model")
    assert exported.scheduler.config.prediction_type == prediction
    torch.testing.assert_close(exported.text_encoder.state_dict(), pipeline.text_encoder.state_dict())

    alone = job.replace({"model.vae": str(saved(tmp_path / "vae.safetensors", vae_of(pipeline.vae, "")))}).model
    torch.testing.assert_close(
        catalog.identify(alone).load("vae", torch.float32).state_dict(), pipeline.vae.state_dict()
    )


def test_a_flux_file_gives_its_transformer_and_takes_the_rest_from_the_config(tiny, photos, tmp_path):
    """diffusers converts only the real width, so this has that, with one block of each kind and no memory behind it."""
    configs = shutil.copytree(tiny("flux"), tmp_path / "configs", ignore=shutil.ignore_patterns("transformer"))
    with torch.device("meta"):
        transformer = FluxTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, guidance_embeds=True)
    write(configs / "transformer/config.json", json.dumps(dict(transformer.config)))
    # Each tensor holds its own number, in 8 bits as such files often are.
    numbers = torch.arange(8, 112, dtype=torch.uint8).view(torch.float8_e4m3fn)
    state = {name: numbers[at].expand(one.shape) for at, (name, one) in enumerate(transformer.state_dict().items())}
    rules = {
        r"time_text_embed\.(timestep|text|guidance)_embedder\.linear_(\d)": lambda m: (
            f"{ {'timestep': 'time', 'text': 'vector'}.get(m[1], m[1]) }_in.{('in', 'out')[int(m[2]) - 1]}_layer"
        ),
        "^context_embedder": "txt_in",
        "^x_embedder": "img_in",
        "^proj_out": "final_layer.linear",
        r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
        "^transformer_blocks": "double_blocks",
        "^single_transformer_blocks": "single_blocks",
        r"(single.*)\.norm\.linear": r"\1.modulation.lin",
        r"(single.*)\.proj_out": r"\1.linear2",
        r"(single.*)\.attn\.": r"\1.",
        r"norm1\.linear": "img_mod.lin",
        r"norm1_context\.linear": "txt_mod.lin",
        r"attn\.to_add_out": "txt_attn.proj",
        r"attn\.to_out\.0": "img_attn.proj",
        r"\.attn\.add_([qkv])_proj": r".txt_attn.to_\1",
        r"\.attn\.norm_added_": ".txt_attn.norm_",
        r"\.attn\.": ".img_attn.",
        r"norm_q\.weight": "norm.query_norm.scale",
        r"norm_k\.weight": "norm.key_norm.scale",
        r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\1",
        r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\1",
    }
    tensors = renamed(type("Holder", (), {"state_dict": lambda: state}), "", rules.items())
    fused(tensors, ("attn.to_q", "attn.to_k", "attn.to_v"), "attn.qkv")
    fused(tensors, ("0.to_q", "0.to_k", "0.to_v", "0.proj_mlp"), "0.linear1")

    file = saved(tmp_path / "flux.safetensors", tensors)
    family = catalog.identify(job_of(file, photos, tmp_path, f"model.config={configs}").model)
    assert family.has_weights() and set(family.parts.replaced) == {"transformer"}
    loaded = family.load("transformer", torch.bfloat16).state_dict()
    assert {name: (one.min().item(), one.max().item()) for name, one in loaded.items()} == {
        name: (one.flatten()[0].item(),) * 2 for name, one in state.items()
    }
    file.unlink()


@pytest.mark.parametrize(
    ("file", "names", "message"),
    [
        ("a.ckpt", ["x"], "must be a .safetensors file"),
        ("a.safetensors", ["x"], "no Stable Diffusion, SDXL, FLUX.1, Qwen-Image or Wan checkpoint"),
        ("a.safetensors", ["guidance_in.x", "double_stream_modulation_img.lin.weight"], "is FLUX.2, whose"),
        ("a.safetensors", ["transformer_blocks.0.txt_mod.1.x", "time_text_embed.addition_t_embedding.x"], "Layered"),
        ("a.safetensors", ["unet.x.lora_A.weight"], "is a LoRA"),
        ("a.safetensors", ["cond_stage_model.model.x"], "Set model.config"),
        ("a.safetensors", ["vector_in.x", "scaled_fp8"], "is quantised with scales"),
        ("cut.safetensors", ["vector_in.x"], "is cut off"),
        ("xl.safetensors", ["conditioner.embedders.1.x"], "is for a StableDiffusionXLPipeline, and model.config"),
        (
            "hollow.safetensors",
            ["cond_stage_model.transformer.x", "model.diffusion_model.input_blocks.0.0.bias"],
            "does not fit",
        ),
    ],
)
def test_a_file_that_is_something_else_is_named(sd, photos, tmp_path, file, names, message):
    path = saved(tmp_path / file, {name: torch.zeros(4) for name in names})
    if file.startswith("cut"):
        write(path, path.read_bytes()[:-1])
    config = [] if file.startswith("a.") else [f"model.config={sd}"]
    with pytest.raises(JobError, match=message):
        train_here(job_of(path, photos, tmp_path / "run", *config))


@pytest.mark.parametrize(("prefix", "name"), [("", "qwen-image-edit"), ("model.diffusion_model.", "qwen-image")])
def test_a_qwen_file_is_the_model_that_its_config_names(tiny, tmp_path, prefix, name):
    weights = load_file(tiny("qwen-image") / "transformer/diffusion_pytorch_model.safetensors")
    file = saved(tmp_path / "qwen.safetensors", {prefix + key: one for key, one in weights.items()})
    family = catalog.identify(Model(path=str(file), config=str(tiny(name))))
    assert family.title.lower() == name and set(family.parts.replaced) == {"transformer"}
    torch.testing.assert_close(family.load("transformer", torch.float32).state_dict(), weights)


def test_a_file_with_2511s_mark_needs_its_config(tiny, tmp_path):
    weights = load_file(tiny("qwen-image-edit-plus") / "transformer/diffusion_pytorch_model.safetensors")
    file = saved(tmp_path / "qwen.safetensors", weights | {"__index_timestep_zero__": torch.zeros(0)})
    family = catalog.identify(model := Model(path=str(file), config=str(tiny("qwen-image-edit-plus"))))
    assert family.parts.single.layout()[1] == "Qwen/Qwen-Image-Edit-2511"
    assert family.load("transformer", torch.float32).zero_cond_t and not list(suitability.in_configs(family, model))
    family.denoiser_config["zero_cond_t"] = False  # as in the release 2509
    assert "gives its references the timestep 0" in next(suitability.in_configs(family, model))[0]


def test_a_kontext_file_is_selected_by_its_config_and_references_say_so(tiny, photos, tmp_path):
    file = saved(tmp_path / "kontext.safetensors", {"guidance_in.x": torch.zeros(1), "double_blocks.x": torch.zeros(1)})
    assert catalog.identify(Model(path=str(file), config=str(tiny("flux-kontext")))).title == "FLUX.1 Kontext"
    job = job_of(file, photos, tmp_path / "run", f"model.config={tiny('flux')}", f"data.references={photos}")
    with pytest.raises(JobError, match=r"FLUX\.1 takes no references.*set model\.config"):
        train_here(job)
