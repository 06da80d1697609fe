"""Every family, on a tiny random model of the real classes, against diffusers' own pipeline."""

import inspect
import json
import shutil
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import Job, JobError
from orchestrator.models import catalog, tensors, trainable
from orchestrator.models.objectives import objective_of
from orchestrator.training.distributed.context import DistributedContext
from orchestrator.training.precision import Precision
from orchestrator.training.step import TrainStep
from testing import edit_families
from testing.helpers import ROOT, column, picture, write
from testing.in_process import train_here
from testing.inputs import CPU, inputs_of, one_picture
from testing.pipelines import ALL_FAMILIES, FAMILIES, HEIGHT, WIDTH, call, denoiser_of, drawn, job_of, recorded, stock

SIZED = {"sdxl": {"original_size": (16, 16)}}
every_family = pytest.mark.parametrize("name", ALL_FAMILIES)


def shaped(name, latents, family):
    """What the pipeline's scheduler steps, as (1, channels, height, width), by the pipeline's own unpacking."""
    from diffusers import FluxPipeline

    if name in ("flux2-klein", "qwen-image21", "flux3-klein"):
        return latents.transpose(1, 2).reshape(1, *family.latent_shape(HEIGHT, WIDTH))
    return FluxPipeline._unpack_latents(latents, HEIGHT, WIDTH, 2) if latents.ndim == 3 else latents


def assert_same_sample(ours, theirs, row, rows, key):
    """`theirs` may hold the unconditional sample too; `row` picks the one to compare."""
    if isinstance(theirs, dict) and theirs:
        assert set(ours) == set(theirs), key
        for inner in theirs:
            assert_same_sample(ours[inner], theirs[inner], row, rows, f"{key}.{inner}")
    elif isinstance(theirs, list) and torch.is_tensor(theirs[0]):
        torch.testing.assert_close(ours[0], theirs[row], msg=lambda text: f"{key}: {text}")
    elif torch.is_tensor(theirs):
        theirs = theirs[row][None] if rows > 1 and theirs.ndim and len(theirs) == rows else theirs
        torch.testing.assert_close(ours.float(), theirs.float().reshape(ours.shape), msg=lambda text: f"{key}: {text}")
    else:
        assert ours == theirs or (theirs in (None, {}) and (ours is None or ours.all())), key


def without_padding(given):
    """Krea 2's pipeline has it inside the text, and training after it."""
    text, mask, positions = "encoder_hidden_states", "encoder_attention_mask", given["position_ids"]
    kept = torch.nn.functional.pad(given[mask][0], (0, given["hidden_states"].shape[1]), value=True)
    return given | {text: given[text][given[mask]][None], mask: None, "position_ids": positions[kept]}


@contextmanager
def given_to(name, denoiser):
    """The arguments of each call. Those of a padded pass are as diffusers' own takes them, without the padding."""
    calls, defaults = [], inspect.signature(denoiser.forward).parameters

    def note(_, arguments, options):
        given = {key: one.default for key, one in defaults.items()} | dict(zip(defaults, arguments, strict=False))
        given |= options
        if name == "qwen-image":
            text, mask = "encoder_hidden_states", "encoder_hidden_states_mask"
            given |= {key: given[key][given[mask]][None] for key in (text, mask)} | {"return_dict": False}
        if name == "qwen-image21":
            text, mask = "encoder_hidden_states", "encoder_hidden_states_mask"
            given |= {text: given[text][given[mask]][None], mask: None, "return_dict": False}
        if name == "flux3-klein":
            text, mask = "encoder_hidden_states", given["mask"]
            given |= {text: given[text][mask][None], "txt_ids": given["txt_ids"][mask[0]], "return_dict": False}
        if name == "chroma":
            given |= {"encoder_hidden_states": given["encoder_hidden_states"][given["mask"]], "return_dict": False}
        if name == "ernie-image":
            given |= {"text_bth": given["text_bth"][:, : given["text_lens"]], "return_dict": False}
        if name == "krea2":
            given = without_padding(given)
        if name == "z-image":
            given |= {"x": given["x"][:, :, None], "cap_feats": [given["cap_feats"][given["mask"]]]}
            given |= {"return_dict": False}
        calls.append(given)

    with denoiser.register_forward_pre_hook(note, with_kwargs=True):
        yield calls


@pytest.mark.parametrize("unconditional", [False, True])
@every_family
def test_the_denoiser_gets_what_the_pipeline_gives_it(tiny, tmp_path, name, unconditional):
    config, _, inputs = inputs_of(one_picture(tiny(name), tmp_path, f"data.caption_dropout={int(unconditional)}"))
    family, pipeline = config.family, stock(tiny(name))
    options = {"flux": {"negative_prompt": "", "true_cfg_scale": 2}, "qwen-image": {"negative_prompt": " "}} | SIZED
    options["qwen-image21"] = {"negative_prompt": "", "true_cfg_scale": 2, "use_kv_cache": False}
    with recorded(denoiser_of(pipeline), "forward") as calls, recorded(pipeline.scheduler, "step") as steps:
        call(pipeline, **options.get(name, {}))
    last_step = calls[len(calls) // 2 :]
    theirs, rows = last_step[unconditional and len(last_step) > 1][0], 3 - len(last_step)
    row = int(unconditional == (name == "z-image"))  # it alone puts the prompt first
    if name == "chroma":
        kept = theirs.pop("attention_mask")[0, :512]
        assert not theirs.pop("txt_ids").any()
        theirs["encoder_hidden_states"] = theirs["encoder_hidden_states"][:, kept]
    if name == "ernie-image":  # the shorter of its two prompts is padded
        theirs["text_bth"] = theirs["text_bth"][:, : theirs["text_lens"][row]]
    if name == "krea2":
        theirs = without_padding(theirs)
    if name == "qwen-image21":  # our pass knows that the image follows the text
        slots, text = theirs.pop("img_mask")[0], theirs["encoder_hidden_states"].shape[1]
        assert not slots[:text].any() and slots[text:].all()
    if (mask := theirs.get("encoder_attention_mask")) is not None:
        theirs["encoder_hidden_states"] = theirs["encoder_hidden_states"] * mask[..., None]

    stepped = steps[-1][0]
    level = pipeline.scheduler.timesteps[-1:] / 1000 if family.flow else pipeline.scheduler.timesteps[-1:]
    model = trainable.load(family, config.job.model, torch.float32, 0).eval()
    with given_to(name, model.denoiser) as own, torch.no_grad():
        model(shaped(name, stepped["sample"], family), level, inputs)
    for key, value in theirs.items():
        assert_same_sample(own[0][key], value, row, rows, key)


@every_family
def test_the_target_the_latents_and_the_shift_are_the_pipelines(tiny, tmp_path, name):
    job = one_picture(tiny(name), tmp_path, "train.timesteps=uniform")
    config, _, inputs = inputs_of(job)
    family, pipeline = config.family, stock(tiny(name))
    even = {"sd3": {"sigmas": [1, 0.5]}}  # its own steps are not evenly spaced
    unguided = {"flux": 3.5, "qwen-image": None, "z-image": 0, "krea2": 0}.get(name, 1)
    with recorded(pipeline.scheduler, "step") as steps, recorded(pipeline.vae, "decode") as decodes:
        call(
            pipeline,
            **{"true_cfg_scale" if name == "qwen-image21" else "guidance_scale": unguided},
            num_inference_steps=50 if name == "flux2-klein" else 2,
            **(SIZED | even).get(name, {}),
        )

    # The prediction is what the pipeline hands its scheduler, whose convention is the objective's.
    stepped, model = steps[0][0], trainable.load(family, config.job.model, torch.float32, 0).eval()
    level = pipeline.scheduler.timesteps[:1] / 1000 if family.flow else pipeline.scheduler.timesteps[:1]
    with torch.no_grad():
        prediction = model(shaped(name, stepped["sample"], family), level, inputs)
    torch.testing.assert_close(prediction, shaped(name, stepped["model_output"], family), atol=1e-4, rtol=1e-4)

    # If the VAE encodes an image to what the pipeline gave it to decode, training must see the pipeline's last latents.
    from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

    raw = next(iter(decodes[0][0].values()))
    posterior = DiagonalGaussianDistribution(torch.cat([raw - 0.5, torch.zeros_like(raw)], dim=1))
    posterior.mean += 0.5 * (not family.draws_latents)
    pipeline.vae.encode = lambda pixels: type("Output", (), {"latent_dist": posterior, "latent": raw})
    final = shaped(name, steps[-1][1][0], family)
    ours = family.latents(
        family.encode_images(pipeline.vae, torch.zeros(1, 3, HEIGHT, WIDTH)), torch.full_like(final, 0.5)
    )
    torch.testing.assert_close(ours, final, atol=1e-4, rtol=1e-4)

    if family.flow:
        middle = pipeline.scheduler.sigmas[len(steps) // 2].item()
        sampling = config.job.train.model_copy(update={"timestep_shift": "auto"})  # some train with another
        own = objective_of(family, sampling, CPU).timesteps(torch.tensor([0.5]), final).item()
        assert own == pytest.approx(middle, abs=1e-3) and own > 0.55


@pytest.mark.parametrize("method", ["lora", "full"])
@every_family
def test_training_lowers_the_loss_and_stock_diffusers_gives_the_trained_output(tiny, photos, tmp_path, name, method):
    base, rate = tiny(name), {"lora": 1e-2, "full": 3e-3}[method]
    settings = (f"model.method={method}", "model.lora={rank: 2, alpha: 8}", f"train.learning_rate={rate}")
    settings += (
        "train.micro_batch_size=4",
        "validation.holdout=4",
        "cache.enabled=true",
        "cache.write=always",
        "train.gradient_checkpointing=true",
    )
    settings += (
        ("validation.prompts=[a fox]", "validation.inference_steps=2", "train.steps=8") if method == "lora" else ()
    )
    run = train_here(job_of(base, photos, tmp_path / "run", *settings))
    before, after = column(run, "validation_loss")
    assert after < before

    exported = tmp_path / "run/model"
    if whole := (exported / "model_index.json").exists():
        loaded = stock(exported)
    else:
        loaded = stock(base)
        loaded.load_lora_weights(exported, weight_name="pytorch_lora_weights.safetensors")
    assert whole == (method == "full" or name.startswith("pixart"))
    trained = drawn(run.pipeline(step=run.summary["steps"]))
    change = np.abs(trained - drawn(stock(base))).max()
    assert change > 1e-3 and np.abs(drawn(loaded) - trained).max() < 1e-2 * change
    if method == "lora":
        assert Image.open(tmp_path / "run/samples/step-00000008.png").size[0] in (16, 32)
    if method == "lora" and name in FAMILIES:
        assert np.abs(drawn(stock(run.export(tmp_path / "merged", "merged"))) - trained).max() < 1e-2 * change
        warm = train_here(run.job.replace({"output": str(tmp_path / "warm"), "validation.prompts": []}))
        assert (warm.summary["images_encoded"], warm.summary["captions_encoded"]) == (0, 0)
        assert column(warm, "grad_norm") == pytest.approx(column(run, "grad_norm"), rel=1e-3)


@pytest.mark.parametrize("name", ["pixart-sigma", "qwen-image", "z-image", "sana", "krea2"])
def test_masked_text_is_stored_without_its_padding(tiny, tmp_path, name):
    config, _, inputs = inputs_of(one_picture(tiny(name), tmp_path))
    spec = config.stream.encoders["text"]
    row = {key: inputs[key][0] for key in ("text", "mask")}
    if config.family.caption_lengths:  # as it was encoded
        whole = tensors.masked([row["text"][row["mask"]]], config.family.caption_tokens)
        row = {key: one[0] for key, one in whole.items()}
    assert len(spec.pack(row)) < row["text"].nbytes / 2
    torch.testing.assert_close(spec.unpack(spec.pack(row)), row)


def test_sd3_keeps_its_buckets_within_its_position_table_and_trains_without_t5(tiny, photos, tmp_path):
    model = shutil.copytree(tiny("sd3"), tmp_path / "model", ignore=shutil.ignore_patterns("*_3"))
    index = json.loads((model / "model_index.json").read_text()) | dict.fromkeys(
        ("text_encoder_3", "tokenizer_3"), (None, None)
    )
    write(model / "model_index.json", json.dumps(index))
    write(tmp_path / "data/wide.png", picture(0, (400, 50)))
    job = job_of(
        model, tmp_path / "data", tmp_path / "run", "data.resolution=48", "data.default_caption=a", "train.steps=1"
    )
    assert train_here(job).job.data.max_aspect < 2
    with pytest.raises(JobError, match="sides of at most 64 px"):
        train_here(job.replace({"data.max_aspect": 4, "output": str(tmp_path / "wider")}))


def test_a_family_from_another_package_registers_through_an_entry_point(sd, photos, tmp_path, monkeypatch):
    source = "from orchestrator.models.families.stable_diffusion import StableDiffusion\n"
    write(
        tmp_path / "site/theirs.py",
        source + "class Theirs(StableDiffusion): title, pipelines = 'Theirs', ('LatentConsistencyModelPipeline',)",
    )
    write(tmp_path / "site/theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1\n")
    write(tmp_path / "site/theirs-1.dist-info/entry_points.txt", "[orchestrator.families]\ntheirs = theirs:Theirs\n")
    index = shutil.copytree(sd, tmp_path / "model") / "model_index.json"
    write(index, index.read_text().replace("StableDiffusionPipeline", "LatentConsistencyModelPipeline"))
    job = job_of(tmp_path / "model", photos, tmp_path / "run", "train.steps=1")
    with pytest.raises(JobError, match="cannot be trained"):
        catalog.identify(job.model)
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert catalog.identify(job.model).title == "Theirs" and train_here(job).summary["status"] == "finished"
    del sys.modules["theirs"]


def test_a_family_that_names_no_known_objective_is_refused(sd, photos, tmp_path, monkeypatch):
    model = job_of(sd, photos, tmp_path / "run").model
    monkeypatch.setattr(type(catalog.identify(model)), "objective_name", "flwo")
    with pytest.raises(JobError, match=r"is 'flwo'\. Make it one of diffusion, flow"):
        catalog.identify(model)


READY = sorted(path for kind in ("lora", "controlnet", "dreambooth") for path in ROOT.glob(f"jobs/*-{kind}.yaml"))
# test_edit_families.py runs those that take references, and test_clips.py Wan's.
READY = [file for file in READY if not file.stem.startswith("wan")]
READY = [file for file in READY if file.stem.rpartition("-")[0] not in (*edit_families.BUILDERS, "flux2-klein-edit")]


@pytest.mark.parametrize("file", READY, ids=lambda file: file.stem)
def test_each_ready_job_trains_its_family(tiny, photos, tmp_path, file):
    name, job = file.stem.rpartition("-")[0].replace("sd15", "sd"), Job.load(file)
    assert job.model.path.count("/") == 1 and job.data.resolution % 64 == 0
    sets = [one.model_dump(exclude_unset=True) | {"path": str(photos)} for one in job.data.sets]
    small = {"model.path": str(tiny(name)), "data.path": sets, "data.resolution": 16, "validation.images": 0}
    small |= {"tracking.to": []}
    run = train_here(job.replace(small | {"train.steps": 1, "output": str(tmp_path / "run")}))
    assert run.summary["status"] == "finished" and run.metrics[0]["grad_norm"] > 0


def test_every_family_has_a_ready_job():
    assert {file.stem.rpartition("-")[0].replace("sd15", "sd") for file in READY} == set(ALL_FAMILIES)


HALVED = [(name, "model.method=lora") for name in FAMILIES]
HALVED += [(name, "model.method=controlnet") for name in ("sdxl", "pixart-alpha")]
HALVED += [("sd3", "model.lora.text_encoder=true"), ("flux", "model.quantize=nf4"), ("z-image", "model.method=full")]


@pytest.mark.parametrize(("name", "setting"), HALVED)
def test_bf16_as_on_a_gpu_trains_and_draws_close_to_fp32(tiny, photos, tmp_path, name, setting):
    more = ("data.conditioning=gray", f"validation.controls={photos / '000.png'}") if "controlnet" in setting else ()
    job = job_of(tiny(name), photos, tmp_path / "fp32", setting, *more, "train.steps=1", "validation.prompts=a")
    job = job.replace({"validation.inference_steps": 1, "train.batch_size": 2})
    halved = train_here(job.replace({"train.precision": "bf16", "output": str(tmp_path / "bf16")}))
    whole = train_here(job.replace({"validation.images": 0}))
    assert column(halved, "loss") == pytest.approx(column(whole, "loss"), rel=0.05)
    assert column(halved, "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=0.3)
    assert np.asarray(Image.open(tmp_path / "bf16/samples/step-00000001.png")).std() > 0


@pytest.mark.parametrize(("name", "setting"), [case for case in HALVED if "quantize" not in case[1]])
def test_a_pass_reads_no_value_on_the_host(tiny, tmp_path, name, setting):
    """Meta tensors have no values, so any `.item()` or branch on one, which would break a graph's capture, raises."""
    more = ("data.conditioning=gray",) if "controlnet" in setting else ()
    config, _, inputs = inputs_of(one_picture(tiny(name), tmp_path, "model.method=lora", setting, *more))
    job, family, meta = config.job, config.family, torch.device("meta")
    model = trainable.load(family, job.model, torch.float32, 0)
    train_step = TrainStep(model, job.train, Precision("fp32", CPU), DistributedContext(meta))
    train_step.add_gradients({key: one.to(meta) for key, one in inputs.items()})
    assert any(one.grad._version for one in train_step.parameters.values()) and family.eager_reason is None
