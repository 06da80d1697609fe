"""The families that take references, on tiny random models of the real classes, against diffusers' own pipelines."""

import functools
import inspect
import json
import shutil
from contextlib import closing, contextmanager
from unittest import mock

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image

from orchestrator import Job, JobError
from orchestrator.driver import prepare
from orchestrator.job import Model
from orchestrator.loading.encode import Encoder
from orchestrator.loading.local import local_stream
from orchestrator.models import catalog, sampling, trainable
from orchestrator.models.objectives import objective_of
from orchestrator.schedule import Cursor
from orchestrator.training import sample_requests
from orchestrator.training.device_prefetcher import DevicePrefetcher
from orchestrator.training.inputs import InputEncoder
from orchestrator.training.transfer import Transfer
from testing import edit_families, edit_sizes, hub, sizes
from testing.capture import audit, meta_train_step
from testing.edit_families import stock
from testing.helpers import ROOT, column, picture, write
from testing.in_process import train_here
from testing.inputs import CPU
from testing.pipelines import PROMPT, job_of, recorded

COUNTS = {"flux-kontext": 1, "flux2-klein": 2, "flux2-dev": 2, "qwen-image-edit": 1, "qwen-image-edit-plus": 2}
"""The references that each is tested with."""
HEIGHT, WIDTH = 8, 32
every_family = pytest.mark.parametrize("name", COUNTS)


def pairs(folder, name, side, captions=(PROMPT, "b")):
    """Wide targets, each with a tall and a square reference that fill their buckets. Returns the job's overrides."""
    shapes = [(side // 2, 2 * side), (side, side)][: COUNTS[name]]
    for number, caption in enumerate(captions):
        write(folder / f"after/{number}.png", picture(number, (WIDTH, HEIGHT)))
        write(folder / f"after/{number}.txt", caption)
        for place, shape in enumerate(shapes):
            write(folder / f"before{place}/{number}.png", picture(10 * place + number + 10, shape))
    folders = [str(folder / f"before{place}") for place in range(len(shapes))]
    return f"data.references={folders}", f"data.reference_resolution={side}"


def references_in(folder, number=0):
    return [Image.open(file).convert("RGB") for file in sorted(folder.glob(f"before*/{number}.png"))]


def side_for(name):
    """The least that its pipeline takes: FLUX.2's wants sides of 64, and Qwen's multiples of 32."""
    return 128 if name.startswith("flux2") else 64


def edited(pipeline, references, prompt=PROMPT, **options):
    """Stock diffusers at the references' own area, as docs/edit-models.md gives it."""
    module, area = inspect.getmodule(type(pipeline)), references[0].width * references[0].height
    options = {"height": HEIGHT, "width": WIDTH, "num_inference_steps": 2, "output_type": "latent"} | options
    if isinstance(pipeline, diffusers.FluxKontextPipeline):
        options |= {"max_area": options["width"] * options["height"], "_auto_resize": False}
    own = getattr(module, "calculate_dimensions", None)

    def dimensions(asked, ratio):
        return own(area if asked == 1024**2 else asked, ratio)

    with mock.patch.object(module, "calculate_dimensions", dimensions, create=True):
        return pipeline(image=references, prompt=prompt, generator=torch.Generator().manual_seed(0), **options).images


@contextmanager
def given_to(denoiser):
    calls = []
    with denoiser.register_forward_pre_hook(lambda _, __, options: calls.append(options), with_kwargs=True):
        yield calls


@pytest.fixture(scope="module")
def loaded(tiny):
    catalog.quiet_libraries()
    return functools.cache(lambda name: stock(tiny(name)))


@pytest.fixture(scope="module")
def prepared(tiny, tmp_path_factory):
    """A function from a family to its data's folder, a worker's config, and two steps of one micro-batch each."""

    @functools.cache
    def prepared(name):
        folder = tmp_path_factory.mktemp(name)
        more = ("train.batch_size=2", "train.steps=2", "model.guidance=3.5") if "qwen" not in name else ()
        job = job_of(tiny(name), folder / "after", folder / "run", *pairs(folder, name, side_for(name)), *more)
        job = job.replace({"train.batch_size": 2, "train.micro_batch_size": 2, "train.steps": 2})
        config = prepare.prepare(job, prepare.output_of(job, False))
        encoders = InputEncoder(Encoder(config.family, ["fp32"], CPU, None), torch.float32)
        stream = local_stream(config.stream, Cursor())
        with closing(DevicePrefetcher(stream, config.family, job.train, Transfer(CPU))) as ready:
            return folder, config, [(one, encoders(one)) for one in ready if one.batch]

    return prepared


def unpacked(family, tokens):
    if family.patch == 1:
        return tokens.transpose(1, 2).reshape(-1, *family.latent_shape(HEIGHT, WIDTH))
    return diffusers.FluxPipeline._unpack_latents(tokens, HEIGHT, WIDTH, 2)


@every_family
def test_the_denoisers_inputs_the_prediction_and_the_shift_are_the_pipelines(prepared, loaded, name):
    (folder, config, [(micro_step, inputs), _]), pipeline = prepared(name), loaded(name)
    family, model = config.family, trainable.load(config.family, config.job.model, torch.float32, 0).eval()
    guidance = {"flux-kontext": 3.5, "flux2-dev": 3.5, "flux2-klein": 1}.get(name)
    for row, caption in enumerate(micro_step.batch.captions):
        references = references_in(folder, int(caption != PROMPT))
        with given_to(pipeline.transformer) as calls, recorded(pipeline.scheduler, "step") as steps:
            edited(pipeline, references, caption, guidance_scale=guidance)
        stepped, level = steps[-1][0], pipeline.scheduler.timesteps[-1:] / 1000
        with given_to(model.denoiser) as own, torch.no_grad():
            prediction = model(unpacked(family, stepped["sample"]).expand(2, -1, -1, -1), level.expand(2), inputs)
        ours = {
            key: one[row : row + 1] if one is not None and len(one) == 2 else one
            for key, one in own[0].items()
            if key != "return_dict"
        }
        if (mask := ours.pop("encoder_hidden_states_mask", None)) is not None:
            ours["encoder_hidden_states"] = ours["encoder_hidden_states"][mask][None]
        theirs = {
            key: one for key, one in calls[-1].items() if torch.is_tensor(one) or key in ("guidance", "img_shapes")
        }
        torch.testing.assert_close(ours, theirs, check_dtype=False, atol=1e-4, rtol=1e-4)
        assert theirs["hidden_states"].shape[1] == (HEIGHT * WIDTH + len(references) * side_for(name) ** 2) / 16
        torch.testing.assert_close(prediction[row], unpacked(family, stepped["model_output"])[0], atol=1e-4, rtol=1e-4)

    count = 50 if name.startswith("flux2") else 2  # FLUX.2's shift depends on it
    with mock.patch.object(type(pipeline), "interrupt", True):
        edited(pipeline, [references[0].resize((64, 64))], num_inference_steps=count, guidance_scale=guidance)
    uniform = config.job.train.model_copy(update={"timestep_shift": "auto", "timesteps": "uniform"})
    middle = objective_of(family, uniform, CPU).timesteps(torch.tensor([0.5]), inputs["clean"]).item()
    assert middle == pytest.approx(pipeline.scheduler.sigmas[count // 2].item(), abs=1e-3) and middle > 0.55


@every_family
def test_a_step_with_references_can_be_captured(prepared, name):
    _, config, steps = prepared(name)
    for method, checkpointing in ("lora", True), ("full", False):
        job = config.job.replace({"model.method": method, "train.gradient_checkpointing": checkpointing})
        train_step = meta_train_step(trainable.load(config.family, job.model, torch.float32, 0), job.train)
        assert f"reference_{COUNTS[name] - 1}" in steps[0][1]
        assert audit(train_step, job.train, steps) == [] and train_step._eager_reason is None


@every_family
def test_the_ready_job_lowers_the_loss_and_stock_diffusers_gives_the_trained_output(tiny, loaded, tmp_path, name):
    job = Job.load(ROOT / f"jobs/{name.replace('klein', 'klein-edit')}-lora.yaml", pairs(tmp_path, name, 16, "abcd"))
    assert job.model.path.count("/") == 1 and job.data.resolution == 1024
    small = {"model.path": str(tiny(name)), "model.quantize": "none", "model.lora": {"rank": 2, "alpha": 8}}
    small |= {"data.path": str(tmp_path / "after"), "data.resolution": 16, "validation.holdout": 2, "tracking.to": []}
    small |= {"train.steps": 5, "train.warmup_steps": 0, "train.learning_rate": 1e-2, "train.snapshot_every": None}
    small |= {"train.batch_size": 2, "train.micro_batch_size": 2, "output": str(tmp_path / "run")}
    run = train_here(job.replace(small))
    before, after = column(run, "validation_loss")
    assert after < before

    references = [Image.open(write(tmp_path / "a.png", picture(3, (64, 64)))).convert("RGB")] * COUNTS[name]
    base, trained = (edited(one, references, num_inference_steps=1) for one in (loaded(name), run.pipeline(step=5)))
    exported = stock(tiny(name))
    exported.load_lora_weights(tmp_path / "run/model", weight_name="pytorch_lora_weights.safetensors")
    change = (trained - base).abs().max()
    assert change > 1e-3 and (edited(exported, references, num_inference_steps=1) - trained).abs().max() < 1e-2 * change


@pytest.mark.parametrize(("name", "part"), [("qwen-image-edit", "processor"), ("flux2-dev", "tokenizer")])
def test_a_processor_comes_from_the_hub_and_is_in_a_full_export(tiny, tmp_path, name, part):
    model = shutil.copytree(tiny(name), tmp_path / "model")
    write(model / part / "video_preprocessor_config.json", "{}")  # which only torchvision's users load
    with hub.server(tmp_path / "home") as server:
        server.repositories["owner/model"] = model
        more = ("model.method=full", "train.steps=1", "train.batch_size=2", *pairs(tmp_path, name, 16))
        run = train_here(job_of("owner/model", tmp_path / "after", tmp_path / "run", *more))
    files = [
        {one.name: one.read_bytes() for one in (root / part).iterdir()} for root in (model, tmp_path / "run/model")
    ]
    assert files[0] == files[1]
    references = [Image.new("RGB", (64, 64), "red")]
    ours, theirs = (
        edited(one, references, num_inference_steps=1) for one in (run.pipeline(), stock(tmp_path / "run/model"))
    )
    torch.testing.assert_close(ours, theirs)


@every_family
def test_validation_draws_what_stock_diffusers_draws_from_references_of_that_size(prepared, loaded, name):
    (folder, config, _), pipeline = prepared(name), loaded(name)
    family, paths = config.family, [str(one) for one in sorted(folder.glob("before*/0.png"))]
    wanted = {
        "prompt": PROMPT,
        "references": paths,
        "width": 24,
        "height": 16,
        "guidance_scale": 2,
        "inference_steps": 1,
    }
    requests = sample_requests.build(config.job, family, [wanted], (), 1, lambda *_: 0)
    modules = {part: one for part, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}
    [ours] = sampling.generate(family, family.pipeline(modules), requests)
    guidance = {"true_cfg_scale": 2, "negative_prompt": " "} if "qwen" in name else {"guidance_scale": 2}
    options = {"width": 24, "height": 16, "num_inference_steps": 1, "output_type": "pil"}
    [theirs] = edited(pipeline, references_in(folder), **options, **guidance)
    assert np.array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["qwen-image-edit", "qwen-image-edit-plus"])
def test_qwens_text_has_one_length_for_references_of_one_size_and_only_the_caption_is_cut(prepared, loaded, name):
    family, pipeline = prepared(name)[1].family, loaded(name)
    room = family.caption_tokens - len(pipeline.processor.tokenizer(family.templated("")).input_ids)
    captions = ["", "a <|image_pad|> {b}", "x" * room, "x" * (room + 1), "x" * 200_000]
    pixels = {"reference_0": torch.zeros(5, 16, 32, 3, dtype=torch.uint8)}
    encode = functools.partial(family.encode_captions, torch.nn.ModuleDict({"text_encoder": pipeline.text_encoder}))
    with torch.no_grad():
        together, alone = encode(captions, pixels), encode(captions[:1], pixels)
    assert together["text"].shape[1:] == alone["text"].shape[1:]
    assert together["mask"].all(1).tolist() == [False, False, True, True, True]
    assert [family.count_truncated([one]) for one in captions] == [0, 0, 0, 1, 1]
    torch.testing.assert_close(together["text"][-1, :-30], together["text"][-3, :-30])
    assert family.text_values < alone["text"].numel() <= family.text_values_with([(32, 16)])


def test_flux2_dev_counts_its_system_message_towards_the_captions_length(prepared):
    family = prepared("flux2-dev")[1].family
    room = 512 - len(f"[system]{diffusers.pipelines.flux2.system_messages.SYSTEM_MESSAGE}[user][end]") - 1
    assert [family.count_truncated(["x" * letters]) for letters in (room, room + 1)] == [0, 1]


def test_flux2_dev_without_references_predicts_as_its_pipeline(prepared, loaded):
    family, pipeline = prepared("flux2-dev")[1].family, loaded("flux2-dev")
    with recorded(pipeline.scheduler, "step") as steps:
        pipeline(prompt="", height=HEIGHT, width=WIDTH, num_inference_steps=1, guidance_scale=3.5, output_type="latent")
    with torch.no_grad():
        text = family.encode_captions(torch.nn.ModuleDict({"text_encoder": pipeline.text_encoder}), [""], {})
        ours = family.predict(pipeline.transformer, unpacked(family, steps[0][0]["sample"]), torch.ones(1), text)
    torch.testing.assert_close(ours, unpacked(family, steps[0][0]["model_output"]))


def test_a_processor_enters_the_text_encoders_identity_and_a_damaged_one_is_refused(tiny, tmp_path):
    name, model = "qwen-image-edit", shutil.copytree(tiny("qwen-image-edit"), tmp_path / "model")

    def identities():
        return [catalog.identify(Model(path=str(model))).encoder_identity(one) for one in ("vae", "text_encoder")]

    before, config = identities(), model / "processor/processor_config.json"
    write(config, config.read_text().replace('"resample": 3', '"resample": 2'))
    assert [one == other for one, other in zip(before, identities(), strict=True)] == [True, False]
    job = job_of(model, tmp_path / "after", tmp_path / "run", *pairs(tmp_path, name, 16))
    for file, message in ("tokenizer.json", "has no vocabulary"), (config.name, "preprocessor_config.json is missing"):
        (model / "processor" / file).unlink()
        with pytest.raises(JobError, match=f"The processor of .*{message}"):
            train_here(job)


def test_kleins_kv_variant_is_refused_by_its_index_or_its_name(tiny, tmp_path):
    model = shutil.copytree(tiny("flux2-klein"), tmp_path / "klein-9b-kv")
    job = job_of(model, tmp_path / "after", tmp_path / "run", *pairs(tmp_path, "flux2-klein", 16))
    with pytest.raises(JobError, match=r"By its name, .* is the KV variant"):
        train_here(job)
    index = json.loads((model / "model_index.json").read_text()) | {"_class_name": "Flux2KleinKVPipeline"}
    write(model / "model_index.json", json.dumps(index))
    with pytest.raises(JobError, match="is the KV variant"):
        catalog.identify(job.model)


def test_references_too_large_for_qwens_text_are_refused(tiny, tmp_path):
    job = job_of(tiny("qwen-image-edit"), tmp_path / "after", tmp_path / "run", *pairs(tmp_path, "qwen-image-edit", 16))
    with pytest.raises(JobError, match=r"References of 2048x2048 .* 4096 tokens"):
        train_here(job.replace({"data.reference_resolution": 2048}))


def test_flux2_dev_has_the_published_numbers_of_parameters(tmp_path):
    folder = edit_sizes.configs("flux2-dev", tmp_path)
    with torch.device("meta"):
        parts = [sizes.built(folder, part) for part in ("transformer", "text_encoder")]
    assert [round(sum(one.numel() for one in part.parameters()) / 1e9, 1) for part in parts] == [32.2, 24.0]
    assert tuple(edit_families.BUILDERS) == edit_sizes.NAMES
