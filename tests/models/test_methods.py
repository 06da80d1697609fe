"""LoRA's options and layouts, ControlNet, earlier runs as a base, and `orchestrator export`."""

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from orchestrator import JobError
from orchestrator.models import catalog, trainable
from orchestrator.models.families.pixart_control import PixArtControlNet, PixArtControlNetPipeline
from orchestrator.models.io import adapters, kohya
from testing.helpers import column, command_here, inspected, picture, write
from testing.in_process import train_here
from testing.inputs import inputs_of, one_picture
from testing.pipelines import HEIGHT, WIDTH, drawn, job_of, stock

LORA = ("model.lora={rank: 2, alpha: 8}", "train.learning_rate=1e-2", "train.steps=3", "train.micro_batch_size=4")


def assert_alike(pipeline, run, base, **options):
    """It draws what the run's weights do, which is not what the base does."""
    trained = drawn(run.pipeline(step=run.summary["steps"]), **options)
    change = np.abs(trained - drawn(stock(base))).max()
    assert change > 1e-3 and np.abs(drawn(pipeline, **options) - trained).max() < 1e-2 * change


def loaded(base, file):
    pipeline = stock(base)
    pipeline.load_lora_weights(file.parent, weight_name=file.name)
    return pipeline


@pytest.mark.parametrize("name", ["sd", "sdxl", "sd3", "flux"])
def test_a_lora_on_the_clips_trains_past_the_cache_and_loads(tiny, photos, tmp_path, name):
    base, cached = tiny(name), ("cache.enabled=true", "cache.write=always", "data.caption_dropout=0.2")
    run = train_here(job_of(base, photos, tmp_path / "run", *LORA, *cached, "model.lora.text_encoder=true"))
    assert (run.summary["captions_encoded"] > 0) == (name in ("sd3", "flux"))  # T5's part is still cached
    file = tmp_path / "run/model/pytorch_lora_weights.safetensors"
    moved = {key.partition(".")[0] for key, one in load_file(file).items() if "lora_B" in key and one.any()}
    assert len(moved) == {"sd": 2, "flux": 2}.get(name, 3)
    assert_alike(loaded(base, file), run, base)
    assert_alike(stock(run.export(tmp_path / "merged", "merged")), run, base)
    if name in ("sd", "sdxl"):
        assert_alike(loaded(base, run.export(tmp_path / "kohya.safetensors", "kohya")), run, base)


KOHYA = {
    "sd": "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_out_0",
    "sdxl": "lora_unet_mid_block_attentions_0_transformer_blocks_0_attn2_to_k",
    "pixart-sigma": "transformer.transformer_blocks.0.attn1.to_q",
    "sd3": "transformer.transformer_blocks.0.attn.add_q_proj",
    "flux": "transformer.transformer_blocks.0.ff.net.2",
    "flux2-klein": "lora_unet_single_blocks_0_linear2",
    "qwen-image": "lora_unet_transformer_blocks_0_attn_to_q",
    "z-image": "diffusion_model.layers.0.attention.to_out.0",
    "sana": "transformer.transformer_blocks.0.attn1.to_q",
}


@pytest.mark.parametrize("name", KOHYA)
def test_a_kohya_export_has_alpha_and_starts_a_lora_of_another_rank_and_alpha(tiny, photos, tmp_path, name):
    run = train_here(job_of(tiny(name), photos, tmp_path / "run", *LORA))
    file = run.export(tmp_path / "out", "kohya")
    assert file == tmp_path / "out/run.safetensors"
    tensors, stem = load_file(file), KOHYA[name]
    if name in ("sd3", "flux", "sana"):  # diffusers reads no alpha for these, so it is in the weights
        unscaled = load_file(tmp_path / "run/model/pytorch_lora_weights.safetensors")[f"{stem}.lora_B.weight"]
        assert torch.equal(tensors[f"{stem}.lora_{'up' if name == 'flux' else 'B'}.weight"], 8 / 2 * unscaled)
    assert tensors.get(f"{stem}.alpha") == {"sd3": None, "sana": None, "flux": 2}.get(name, 8)
    model = run.job.replace({"model.lora": {"init": str(file), "rank": 3, "alpha": 1}}).model
    family = catalog.identify(model)
    encoders = {one: family.load_encoder(one, torch.float32) for one in family.encoders}
    assert_alike(trainable.load(family, model, torch.float32, 0).eval().pipeline(encoders), run, tiny(name))


def test_a_lora_with_the_original_sdxl_names_is_read_and_one_that_does_not_fit_is_named(tiny, photos, tmp_path):
    def file_of(name, **more):
        stem, draw = "lora_unet_input_blocks_3_1_transformer_blocks_0_attn1_to_q", torch.Generator().manual_seed(0)
        tensors = {f"{stem}.lora_down.weight": torch.randn(2, 32, generator=draw), f"{stem}.alpha": torch.tensor(1.0)}
        save_file(tensors | {f"{stem}.lora_up.weight": torch.randn(32, 2, generator=draw)} | more, tmp_path / name)
        return tmp_path / name

    base = tiny("sdxl")
    model = job_of(base, photos, tmp_path, f"model.merge={file_of('good.safetensors')}").model
    ours, theirs = catalog.identify(model).load("unet", torch.float32), loaded(base, tmp_path / "good.safetensors")
    theirs.fuse_lora()
    theirs.unload_lora_weights()
    torch.testing.assert_close(ours.state_dict(), theirs.unet.state_dict())

    stray = file_of("stray.safetensors", **{"lora_unet_mid_block_x.lokr_w1": torch.ones(1)})
    clip = file_of("clip.safetensors", **{"lora_te1_text_model_encoder_layers_0_mlp_fc1.alpha": torch.ones(1)})
    for overrides, message in [
        ((f"model.lora.init={stray}",), "not a usable adapter for this SDXL model"),
        ((f"model.lora.init={clip}",), "model.lora.text_encoder=true"),
        ((f"model.lora.init={tmp_path / 'good.safetensors'}", "model.lora.rank=1"), "has rank 2"),
        (("model.lora.targets=[to_q, to_z]",), "no layer is called 'to_z'. Names end in .*to_out.0"),
    ]:
        with pytest.raises(JobError, match=message):
            train_here(job_of(base, photos, tmp_path / "run", *overrides))


@pytest.mark.parametrize(
    ("targets", "endings"), [("[attn2.to_(k|v), conv1]", {"to_k", "to_v", "conv1"}), ("all-linear", None)]
)
def test_chosen_targets_alone_are_adapted_and_load(sd, photos, tmp_path, targets, endings):
    run = train_here(job_of(sd, photos, tmp_path / "run", *LORA, f"model.lora.targets={targets}"))
    file = tmp_path / "run/model/pytorch_lora_weights.safetensors"
    adapted = {key.split(".")[-3] for key in load_file(file)}
    assert adapted == endings if endings else {"to_q", "proj", "time_emb_proj"} < adapted
    assert_alike(loaded(sd, file), run, sd)


def test_export_takes_any_kept_step_with_or_without_the_average_and_overwrites_nothing(
    least_sd, photos, tmp_path, capsys
):
    job = job_of(least_sd, photos, tmp_path / "run", *LORA, "train.ema_decay=0.2", "train.snapshot_every=1")
    run = train_here(job)

    def exported(*options):
        folder = tmp_path / "-".join(map(str, ("out", *options)))
        assert command_here("export", run.path, "--to", folder, *options) == 0
        return torch.cat([one.flatten() for one in load_file(folder / "pytorch_lora_weights.safetensors").values()])

    live, second, third = exported("--no-ema"), exported("--step", 2), exported()
    torch.testing.assert_close(third, 0.2 * second + 0.8 * live)
    assert not torch.allclose(third, live, atol=1e-4)
    assert (tmp_path / "out/pytorch_lora_weights.safetensors").read_bytes() == (
        tmp_path / "run/model/pytorch_lora_weights.safetensors"
    ).read_bytes()
    for options, message in [
        ((), "exists"),
        (("--format", "gguf"), "exports as"),
        (("--step", 9), "no whole snapshot"),
    ]:
        assert command_here("export", run.path, "--to", tmp_path / ("new" if options else "out"), *options) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


def test_the_same_adapters_give_the_same_bytes(sd, tmp_path):
    family = catalog.identify(job_of(sd, tmp_path, tmp_path / "run").model)
    one = {"unet": {"é.to_q": adapters.Adapter(torch.ones(2, 3), torch.ones(3, 2), 2)}}
    for save in (adapters.write_diffusers, lambda *arguments: kohya.write(family, *arguments)):
        files = set()
        for _ in range(20):
            save(one, tmp_path / "lora.safetensors")
            files.add((tmp_path / "lora.safetensors").read_bytes())
        assert len(files) == 1
        assert sum(tensor.sum() for tensor in load_file(tmp_path / "lora.safetensors").values() if tensor.dim()) == 12


@pytest.mark.parametrize(
    ("name", "source"), [("sd", "canny"), ("sdxl", "paired"), ("pixart-alpha", "gray"), ("pixart-sigma", "paired")]
)
def test_a_controlnet_starts_as_the_base_learns_and_loads(tiny, photos, tmp_path, name, source):
    base, hint = tiny(name), picture(7, (WIDTH, HEIGHT))
    controls = f"data.control={photos}" if source == "paired" else f"data.conditioning={source}"
    settings = (
        controls,
        "model.method=controlnet",
        "train.learning_rate=3e-3",
        "train.steps=8",
        "train.micro_batch_size=4",
        "validation.holdout=4",
    )
    settings += ("cache.enabled=true", "train.gradient_checkpointing=true", "validation.inference_steps=2")
    settings += ("validation.prompts=[a]", f"validation.controls=[{photos / '000.png'}]")
    job = job_of(base, photos, tmp_path / "run", *settings)
    run = train_here(job)
    before, after = column(run, "validation_loss")
    plain = train_here(
        job_of(base, photos, tmp_path / "plain", "validation.holdout=4", "train.steps=1", "train.micro_batch_size=4")
    )
    assert after < before == pytest.approx(column(plain, "validation_loss")[0], rel=1e-5)

    if name.startswith("pixart"):
        pipeline = PixArtControlNetPipeline(stock(base), PixArtControlNet.from_pretrained(tmp_path / "run/model"))
    else:
        cls = (
            diffusers.StableDiffusionControlNetPipeline
            if name == "sd"
            else diffusers.StableDiffusionXLControlNetPipeline
        )
        pipeline = stock(base, cls, controlnet=diffusers.ControlNetModel.from_pretrained(tmp_path / "run/model"))
    assert_alike(pipeline, run, base, image=hint)
    assert_alike(run.pipeline(), run, base, image=hint)
    assert not np.array_equal(drawn(pipeline, image=hint), drawn(pipeline, image=picture(8, (WIDTH, HEIGHT))))
    assert command_here("sample", run.path, "--to", tmp_path / "out", "--count", 1, "--steps", 1) == 0

    warm = train_here(job.replace({"output": str(tmp_path / "warm"), "validation.images": 0}))
    assert warm.summary["images_encoded"] == 0
    assert column(warm, "grad_norm") == pytest.approx(column(run, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("name", ["sd", "sdxl"])
def test_the_controlnet_gets_the_pixels_that_the_pipeline_gives_it(tiny, tmp_path, name):
    hint = write(tmp_path / "hints/a.png", picture(3, (16, 16)))
    _, _, inputs = inputs_of(
        one_picture(tiny(name), tmp_path, "model.method=controlnet", f"data.control={hint.parent}")
    )
    cls = diffusers.StableDiffusionControlNetPipeline if name == "sd" else diffusers.StableDiffusionXLControlNetPipeline
    processor = stock(tiny(name), cls, controlnet=None).control_image_processor
    torch.testing.assert_close(inputs["control"], processor.preprocess(Image.open(hint)))


def test_edges_are_found_after_the_crop_and_shown_by_inspect(tmp_path):
    halves = np.zeros((64, 128, 3), np.uint8)
    halves[:, 48:] = 255  # a centre crop to 32 px puts this border at column 8
    write(tmp_path / "data/a.png", Image.fromarray(halves))
    (row,) = inspected(
        tmp_path / "data", "data.conditioning=canny", "data.max_aspect=1", preview=tmp_path / "out"
    ).values()
    assert set(np.nonzero(np.asarray(Image.open(row["control_preview"])))[1]) in ({7}, {8})


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_controlnet_trains_on_top_of_an_earlier_run(sd, photos, tmp_path, method):
    clips = ("model.lora.text_encoder=true",) if method == "lora" else ()
    earlier = train_here(
        job_of(sd, photos, tmp_path / "earlier", *LORA, *clips, f"model.method={method}", "validation.holdout=4")
    )
    settings = ("model.method=controlnet", "data.conditioning=blur", "validation.holdout=4", "train.steps=1")
    job = job_of(earlier.path, photos, tmp_path / "run", *settings, "train.micro_batch_size=4")
    first, *_ = column(train_here(job), "validation_loss")
    assert first == pytest.approx(column(earlier, "validation_loss")[-1], rel=1e-4)
    assert first != pytest.approx(column(earlier, "validation_loss")[0], rel=1e-3)
    assert train_here(job.replace({"train.steps": 2})).summary["restarts"] == 1
    with pytest.raises(JobError, match="trained a ControlNet"):
        train_here(job_of(tmp_path / "run", photos, tmp_path / "third"))
