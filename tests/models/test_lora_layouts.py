"""Other trainers' LoRA files: each tensor lands in its rows of its layer, or the file is refused by name."""

import json

import diffusers
import pytest
import torch
from diffusers.loaders import single_file_utils

from orchestrator import JobError
from orchestrator.driver import prepare
from orchestrator.models import catalog
from orchestrator.models.io import adapters, original_names
from orchestrator.models.io.single_file import SingleFile
from testing.helpers import command_here, write
from testing.in_process import train_here
from testing.pipelines import job_of, stock
from tests.models.loras import ALPHA, RANK, change, changes_in, drawn, family_of, keyed, part_of, saved

KOHYA, PEFT = (".lora_down.weight", ".lora_up.weight"), (".lora_A.weight", ".lora_B.weight")
XLABS, NAMED = (".down.weight", ".up.weight"), (".lora_A.default.weight", ".lora_B.default.weight")
OLD = ("_lora.down.weight", "_lora.up.weight")
BLOCK, SINGLE = "transformer.transformer_blocks.0.", "transformer.single_transformer_blocks.0."
UNET, CLIP = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q", "encoder.layers.0.self_attn.q_proj"
T5, QKV = "encoder.block.0.layer.0.SelfAttention.q", ("to_q", "to_k", "to_v")
ATTENTION = [f"{BLOCK}attn.{one}" for one in QKV]
SINGLE_ATTENTION = [f"{SINGLE}attn.{one}" for one in QKV]
STEM = f"lora_unet_{UNET.replace('.', '_')}"


def fitting(base, layers, seed=0):
    """Matrices for the layers as one, and each layer's change."""
    shapes = [part_of(base, name.split(".")[0]).get_submodule(name.split(".", 1)[1]).weight.shape for name in layers]
    down, up = drawn((sum(shape[0] for shape in shapes), *shapes[0][1:]), seed)
    return down, up, dict(zip(layers, change(down, up).split([shape[0] for shape in shapes]), strict=True))


@pytest.mark.parametrize(
    ("name", "stem", "names", "layers"),
    [
        ("sd", "diffusion_model.input_blocks.1.1.transformer_blocks.0.attn1.to_q", PEFT, [f"unet.{UNET}"]),
        ("sd", "unet." + UNET.replace("to_q", "processor.to_q"), OLD, [f"unet.{UNET}"]),
        ("sd", f"base_model.model._orig_mod.{UNET}", NAMED, [f"unet.{UNET}"]),
        ("sd", f"lycoris_{UNET.replace('.', '_')}", KOHYA, [f"unet.{UNET}"]),
        ("sd", f"text_encoders.clip_h.transformer.text_model.{CLIP}", KOHYA, [f"text_encoder.{CLIP}"]),
        ("sd", "text_encoder.text_model.encoder.layers.0.self_attn.to_q", OLD, [f"text_encoder.{CLIP}"]),
        ("sdxl", f"text_encoders.clip_g.transformer.text_model.{CLIP}", PEFT, [f"text_encoder_2.text_model.{CLIP}"]),
        ("sdxl", "lora_te2_text_projection", KOHYA, ["text_encoder_2.text_projection"]),
        ("flux", "lora_unet_single_blocks_0_linear1", KOHYA, [*SINGLE_ATTENTION, f"{SINGLE}proj_mlp"]),
        ("flux", "diffusion_model.single_blocks.0.linear1_qkv", PEFT, SINGLE_ATTENTION),
        ("flux", "base_model.model.double_blocks.0.img_attn.qkv", PEFT, ATTENTION),
        ("flux", "double_blocks.0.processor.qkv_lora1", XLABS, ATTENTION),
        ("flux", "double_blocks.0.processor.proj_lora2", XLABS, [f"{BLOCK}attn.to_add_out"]),
        ("flux", "single_blocks.0.processor.qkv_lora", XLABS, SINGLE_ATTENTION),
        ("flux", "lora_transformer_transformer_blocks_0_ff_net_2", KOHYA, [f"{BLOCK}ff.net.2"]),
        ("flux", "lora_transformer_norm_out_linear", KOHYA, ["transformer.norm_out.linear"]),
        ("flux", f"lora_te2_{T5.replace('.', '_')}", KOHYA, [f"text_encoder_2.{T5}"]),
        ("flux", f"lora_te3_{T5.replace('.', '_')}", KOHYA, [f"text_encoder_2.{T5}"]),
        ("sd3", f"text_encoders.t5xxl.transformer.{T5}", PEFT, [f"text_encoder_3.{T5}"]),
        ("sd3", "lora_unet_joint_blocks_0_x_block_attn_qkv", KOHYA, ATTENTION),
        ("pixart-alpha", "diffusion_model.blocks.0.mlp.fc1", PEFT, [f"{BLOCK}ff.net.0.proj"]),
        ("pixart-alpha", "lora_unet_blocks_0_cross_attn_kv_linear", KOHYA, [f"{BLOCK}attn2.to_{one}" for one in "kv"]),
        ("pixart-alpha", "diffusion_model.t_block.1", KOHYA, ["transformer.adaln_single.linear"]),
        ("flux2-klein", "diffusion_model.sformer_blocks.0.attn.to_q", PEFT, ATTENTION[:1]),
        ("qwen-image", "transformer_blocks.0.img_mod.1", NAMED, [f"{BLOCK}img_mod.1"]),
        ("qwen-image", "diffusion_model.transformer_blocks.0.attn.to_out.0", PEFT, [f"{BLOCK}attn.to_out.0"]),
        ("z-image", "lora_unet_layers_0_feed_forward_w1", KOHYA, ["transformer.layers.0.feed_forward.w1"]),
        (
            "z-image",
            "text_encoders.qwen3_4b.transformer.model.layers.0.mlp.up_proj",
            PEFT,
            ["text_encoder.model.layers.0.mlp.up_proj"],
        ),
    ],
)
def test_a_layer_is_found_by_any_trainers_name(tiny, tmp_path, name, stem, names, layers):
    down, up, wanted = fitting(tiny(name), layers)
    file = saved(tmp_path / "lora.safetensors", keyed(stem, down, up, names))
    torch.testing.assert_close(changes_in(tiny(name), file), wanted)


class Checkpoint(dict):
    """The converters also ask for biases and norms, which a LoRA has not."""

    def __missing__(self, key):
        return torch.zeros(21504 if "linear1" in key else 6)

    def pop(self, key, *default):
        return super().pop(key) if key in self else self[key]


def convert_unet(checkpoint, config):
    unet = {f"model.diffusion_model.{key}": one for key, one in checkpoint.items()}
    unet |= {key.replace(".weight", ".bias"): one for key, one in unet.items()}
    unet |= {f"model.diffusion_model.out.0.{kind}": torch.zeros(1) for kind in ("weight", "bias")}
    return single_file_utils.convert_ldm_unet_checkpoint(unet, config)


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("sd", convert_unet),
        ("sdxl", convert_unet),
        ("sd3", single_file_utils.convert_sd3_transformer_checkpoint_to_diffusers),
        ("flux", single_file_utils.convert_flux_transformer_checkpoint_to_diffusers),
        ("flux2-klein", single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers),
        ("z-image", single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers),
        ("sana", single_file_utils.convert_sana_transformer_to_diffusers),
    ],
)
def test_original_names_are_placed_as_diffusers_places_a_checkpoints_weights(tiny, tmp_path, name, convert):
    """An up matrix has its weight's rows, so the converter of checkpoints says where each of them belongs."""
    family = family_of(tiny(name))
    module = part_of(tiny(name), part := family.denoiser_folder)
    if name == "flux":  # its converter knows the published width only
        with torch.device("meta"):
            module = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, guidance_embeds=True)
    layers, tensors, checkpoint = adapters.layers_of(module), {}, Checkpoint()
    originals = original_names.to_read(type(module).__name__, layers)
    originals = {key: own for key, own in originals.items() if "processor" not in key and "linear1_" not in key}
    originals |= {key: (key,) for key in layers if not any(key in own for own in originals.values())}
    for seed, (original, own) in enumerate(originals.items()):
        shape = (sum(len(layers[one].weight) for one in own), *layers[own[0]].weight.shape[1:])
        down, checkpoint[f"{original}.weight"] = drawn(shape, seed)
        tensors |= keyed(f"diffusion_model.{original}", down, checkpoint[f"{original}.weight"])
    file = SingleFile.find(str(saved(tmp_path / "lora.safetensors", tensors)), "model.merge")
    found = {layer: one.up for layer, one in adapters.read(family, file, part, module).items()}
    converted = convert(checkpoint, config=module.config)
    torch.testing.assert_close(found, {layer: converted[f"{layer}.weight"] for layer in layers})


@pytest.mark.parametrize("prefix", ["unet.", "", None])
def test_alpha_comes_from_diffusers_notes_or_pefts_config(least_sd, tmp_path, prefix):
    layers = (UNET, UNET.replace("to_q", "to_k"))
    (down, up), tensors = drawn((16, 16)), {}
    for layer in layers:
        tensors |= keyed(f"{'base_model.model.' if prefix is None else prefix}{layer}", down, up, PEFT, alpha=None)
    config = {"lora_alpha": 5, "alpha_pattern": {"to_k": 7}, "use_rslora": True}
    notes = {"lora_adapter_metadata": json.dumps({f"{prefix}{key}": one for key, one in config.items()})}
    if prefix is None:
        write(tmp_path / "adapter_config.json", json.dumps(config))
    file = saved(tmp_path / "adapter_model.safetensors", tensors, None if prefix is None else notes)
    wanted = {f"unet.{layer}": change(down, up, alpha * RANK**0.5) for layer, alpha in zip(layers, (5, 7), strict=True)}
    torch.testing.assert_close(changes_in(least_sd, file), wanted)


def test_pefts_config_is_for_every_part(least_sd, tmp_path):
    down, up, wanted = fitting(least_sd, [f"text_encoder.{CLIP}"])
    write(tmp_path / "adapter_config.json", json.dumps({"lora_alpha": ALPHA}))
    file = saved(tmp_path / "adapter_model.safetensors", keyed(f"text_encoder.{CLIP}", down, up, PEFT, alpha=None))
    torch.testing.assert_close(changes_in(least_sd, file), wanted)


def test_an_alpha_may_be_named_after_its_matrix_as_diffusers_converts_it(least_sd, tmp_path):
    down, up, wanted = fitting(least_sd, [f"unet.{UNET}"])
    tensors, alphas = diffusers.StableDiffusionPipeline.lora_state_dict(keyed(STEM, down, up))[:2]
    assert [key.endswith("to_q_lora.down.weight.alpha") for key in alphas] == [True]
    file = saved(tmp_path / "lora.safetensors", tensors | {key: torch.tensor(one) for key, one in alphas.items()})
    torch.testing.assert_close(changes_in(least_sd, file), wanted)


def test_copies_of_an_adapter_and_differences_of_zero_change_nothing(tiny, tmp_path):
    down, up, wanted = fitting(tiny("flux"), ATTENTION)
    tensors = keyed("diffusion_model.double_blocks.0.img_attn.qkv", down, up)
    tensors |= keyed(ATTENTION[0], down.bfloat16(), up.chunk(3)[0].bfloat16())
    tensors |= {f"diffusion_model.{key}": torch.zeros(8) for key in ("img_in.diff_b", "double_blocks.0.norm.diff")}
    torch.testing.assert_close(changes_in(tiny("flux"), saved(tmp_path / "lora.safetensors", tensors)), wanted)
    tensors["diffusion_model.img_in.diff_b"][-1] = 1e-8
    with pytest.raises(JobError, match=r"biases, such as diffusion_model\.img_in\.diff_b"):
        changes_in(tiny("flux"), saved(tmp_path / "lora.safetensors", tensors))


def checked(base, photos, folder, *overrides):
    """All that happens to a job before Ray starts and weights load."""
    job = job_of(base, photos, folder / "run", *overrides)
    return prepare.prepare(job, prepare.output_of(job, False))


def test_pefts_file_says_when_its_config_is_missing_or_no_use(least_sd, photos, tmp_path, logged):
    file = saved(tmp_path / "adapter_model.safetensors", keyed(UNET, *drawn((16, 16)), PEFT, alpha=None))
    checked(least_sd, photos, tmp_path, f"model.merge={file.parent}")
    assert sum("no adapter_config.json beside it" in message for message in logged) == 1
    for config, message in [("{", "is damaged"), ("[]", "is damaged"), ('{"init_lora_weights": "pissa"}', "as pissa")]:
        write(tmp_path / "adapter_config.json", config)
        with pytest.raises(JobError, match=message):
            checked(least_sd, photos, tmp_path, f"model.merge={file}")
    write(tmp_path / "adapter_config.json", "{}")  # without init_lora_weights, as the last message advises
    assert checked(least_sd, photos, tmp_path, f"model.merge={file}").job.model.merge == [str(file)]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({f"{STEM}.dora_scale": (1, 16)}, "magnitudes for the columns"),
        ({"unet.conv_in.lora_magnitude_vector.weight": (16,)}, "no down matrix"),
        ({f"{STEM}.hada_w1_a": (16, 2)}, "no hada_w1_b matrix"),
        ({f"{STEM}.lokr_w1": (4, 4)}, "no lokr_w2 matrix"),
        ({f"{STEM}.lokr_w1": (4, 4), f"{STEM}.lokr_w2": (4, 4)}, "a second adapter for its layer"),
        ({f"{STEM}.lokr_t2": (2, 2, 3, 3)}, "Tucker"),
        ({f"{STEM}.oft_blocks": (4, 4, 4)}, "OFT"),
        ({f"{STEM}.lora_mid.weight": (2, 2, 3, 3)}, "Tucker"),
        ({"diffusion_model.out.0.diff": (16,)}, "differences of weights"),
        ({f"{STEM}.diff_b": (16,)}, "biases"),
        ({f"unet.{UNET}.lora_B.bias": (16,)}, "biases"),
        ({"bundle_emb.fox.clip_l": (1, 32)}, "embeddings"),
        ({"unet.conv_in.weight": (16, 4, 3, 3)}, "neither .* such as unet.conv_in.weight"),
        ({f"lora_te3_{T5}.lora_down.weight": (2, 16)}, "adapts a large text encoder"),
        ({f"lora_te2_{CLIP}.alpha": ()}, "adapts a text_encoder_2"),
        ({"vae.quant_conv.lora_A.weight": (2, 8)}, "adapts a VAE"),
        ({"lora_unet_conv_in.lora_down.weight": (2, 36)}, "no up matrix"),
        ({f"{STEM}.lora_up.weight": (16, 3)}, "its up matrix"),
        ({f"{STEM}.lora_A.weight": (2, 16)}, "for the same layer"),
        ({f"{STEM}.alpha": (2,)}, "not one number"),
    ],
)
def test_what_is_no_usable_adapter_is_refused_by_name_before_weights_load(least_sd, photos, tmp_path, more, message):
    tensors = keyed(STEM, *drawn((16, 16))) | {key: torch.ones(shape) for key, shape in more.items()}
    file = saved(tmp_path / "style.safetensors", tensors)
    for settings in ([f"model.lora.init={file}"], [f"model.merge={file}", "model.method=full"]):
        with pytest.raises(JobError, match=f"style.safetensors .*{message}"):
            checked(least_sd, photos, tmp_path, *settings)


@pytest.mark.parametrize(
    ("stem", "shape", "factor", "message"),
    [
        ("lora_unet_input_blocks_9_1_proj_in", (16, 16), 1, "no layer for lora_unet_input_blocks_9"),
        ("lora_te_text_model_encoder_layers_7_mlp_fc1", (32, 32), 1, "the text_encoder has no layer"),
        (STEM.replace("to_q", "to_k"), (16, 24), 1, r"a weight of \(16, 24\), and this has \(16, 16\)"),
        (STEM.replace("to_q", "to_k"), (16, 16), torch.nan, "NaN"),
        (f"unet.{UNET}", (16, 16), 1.05, "a second adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_named(least_sd, tmp_path, stem, shape, factor, message):
    down, up = drawn(shape)
    file = saved(tmp_path / "lora.safetensors", keyed(STEM, *drawn((16, 16))) | keyed(stem, down, up * factor))
    with pytest.raises(JobError, match=message):
        changes_in(least_sd, file)


def test_a_dora_by_columns_ends_the_command_with_status_2_and_a_plain_lora_then_trains(
    least_sd, photos, tmp_path, capsys
):
    plain = keyed(STEM, *drawn((16, 16)))
    file = saved(tmp_path / "style.safetensors", plain | {f"{STEM}.dora_scale": torch.ones(1, 16)})
    job = job_of(least_sd, photos, tmp_path / "run", f"model.merge={file}", "train.steps=1")
    assert command_here("train", write(tmp_path / "job.yaml", json.dumps(job.to_dict()))) == 2
    assert "DoRA" in capsys.readouterr().err
    saved(file, plain)
    assert train_here(job).summary["status"] == "finished"


def test_comfyuis_flux_lora_is_merged_into_the_transformer_the_clip_and_t5(tiny, photos, tmp_path):
    base, tensors, wanted = tiny("flux"), {}, {}
    for stem, layers in {
        "diffusion_model.double_blocks.0.img_attn.qkv": ATTENTION,
        f"text_encoders.clip_l.transformer.text_model.{CLIP}": [f"text_encoder.{CLIP}"],
        f"text_encoders.t5xxl.transformer.{T5}": [f"text_encoder_2.{T5}"],
    }.items():
        down, up, changes = fitting(base, layers)
        tensors, wanted = tensors | keyed(stem, down, up), wanted | changes
    file = saved(tmp_path / "style.safetensors", tensors)
    job = job_of(base, photos, tmp_path / "run", "model.lora.targets=ff.net.2", "train.steps=1")
    with pytest.raises(JobError, match=r"also adapts the text_encoder_2.* Give it as model\.merge"):
        train_here(job.replace({"model.lora.init": str(file)}))
    merged, found = stock(train_here(job.replace({"model.merge": str(file)})).export(tmp_path / "out", "merged")), {}
    for part in ("transformer", "text_encoder", "text_encoder_2"):
        for name, layer in adapters.layers_of(part_of(base, part)).items():
            difference = merged.components[part].get_submodule(name).weight - layer.weight
            found |= {f"{part}.{name}": difference} if difference.any() and "ff.net.2" not in name else {}
    torch.testing.assert_close(found, wanted)


def test_init_names_the_rank_that_all_parts_need_and_then_trains(least_sd, photos, tmp_path):
    clip = keyed(f"text_encoder.{CLIP}", torch.ones(5, 32), torch.zeros(32, 5))
    file = saved(tmp_path / "style.safetensors", keyed(STEM, *drawn((16, 16))) | clip)
    settings = [f"model.lora.init={file}", "model.lora.rank=1", "train.steps=1"]
    for message, remedy in [("text_encoder=true", "model.lora.text_encoder=true"), ("rank 5", "model.lora.rank=5")]:
        with pytest.raises(JobError, match=message):
            checked(least_sd, photos, tmp_path, *settings)
        settings.append(remedy)
    assert train_here(job_of(least_sd, photos, tmp_path / "run", *settings)).summary["status"] == "finished"


def test_a_merge_into_t5_shares_no_cache_with_releases_that_left_it_out(tiny, tmp_path):
    for stem, is_as_released in (("lora_te1_layer", True), ("lora_te3_layer", False)):
        file = saved(tmp_path / f"{stem}.safetensors", keyed(stem, *drawn((4, 4))))
        family = catalog.identify(job_of(tiny("flux"), "data", "run", f"model.merge={file}").model)
        released = family.parts.identity([*family.text_parts, "tokenizer", "tokenizer_2"])
        assert (family.encoder_identity("text_encoder") == released) == is_as_released
