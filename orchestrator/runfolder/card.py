"""The model card: README.md beside exported weights, in the form that the Hugging Face Hub reads.

People publish it. So it names hub models, and of anything else only the last part of its path.
"""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from orchestrator.job import Job
from orchestrator.job.loss import BUILT_IN
from orchestrator.models.family import Family
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.parts import LORA_FILE
from orchestrator.models.method import Method
from orchestrator.text import printable

FILE = "README.md"
_MARK = b"<!-- Written by orchestrator, which replaces this card only while it is unedited: "


def write_card(job: Job, method: Method, step: int, folder: Path) -> None:
    """Into a folder that `method` has exported to. `job` is resolved."""
    family, is_pipeline = method.family, (folder / "model_index.json").exists()
    if (folder / FILE).exists():  # another package's method has written its own
        return
    triggers = _triggers(job) if family.captioned else []
    task = "text-to-image" if family.captioned else "unconditional-image-generation"
    is_adapter = (folder / LORA_FILE).exists() or job.model.method == "controlnet"
    front: dict[str, object] = {"library_name": "diffusers", "pipeline_tag": task}
    front["tags"] = [task, "diffusers", *([job.model.method] if is_adapter else [])]
    if family.files.revision and not (family.parts.single or job.model.from_scratch):
        front["base_model"] = family.files.path
    if triggers:
        front["instance_prompt"] = triggers[0]
    base = _code(_name(family.parts.single.location.uri if family.parts.single else family.files))
    origin = "random weights" if job.model.from_scratch else base
    parts = [
        f"---\n{yaml.safe_dump(front, allow_unicode=True, sort_keys=False, width=1 << 30)}---",
        f"# {family.title} {method.title}",
        f"Trained from {origin} for {step:,} step{'s' * (step != 1)}."
        + (" The LoRA is merged into this pipeline." if is_pipeline and job.model.method == "lora" else ""),
    ]
    if triggers:
        parts += ["## Trigger words", "\n".join(f"- {_code(one)}" for one in triggers)]
    if loading := list(_loading(job, family, folder)):
        head = ["import torch", "import diffusers", "", 'device = "cuda" if torch.cuda.is_available() else "cpu"']
        half = 'torch.bfloat16 if device == "cuda" else torch.float32' if family.captioned else "torch.float32"
        code = [*head, f"dtype = {half}", 'model = "path/to/this/model"  # or its name on the hub', *loading]
        code += _drawing(job, family, triggers[0] if triggers else "a photograph")
        parts += ["## Use", "\n".join(["```python", *code, "```"])]
    parts += ["## Training", "\n".join(f"- {name}: {value}" for name, value in _settings(job))]
    body = ("\n\n".join(parts) + "\n\n").encode()
    (folder / FILE).write_bytes(body + _signature(body))


def is_edited(card: bytes | None) -> bool:
    """Whether there is one that is not as `write_card` left it."""
    body, mark, rest = (card or b"").rpartition(_MARK)
    return bool(card) and mark + rest != _signature(body)


def _signature(body: bytes) -> bytes:
    return _MARK + hashlib.sha256(body).hexdigest()[:16].encode() + b" -->\n"


def _triggers(job: Job) -> list[str]:
    sets = [one for one in job.data.sets if not one.regularization]
    given = [
        (getattr(one, key) or "").replace("[trigger]", one.trigger_word or "[trigger]")
        for key in ("trigger_word", "caption_prefix", "default_caption")
        for one in sets
    ]
    return list(dict.fromkeys(filter(None, (printable(" ".join(one.split())).strip(" ,") for one in given if one))))


def _code(text: str) -> str:
    """A span that Markdown shows as it is, whatever backticks it has."""
    ticks = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def _name(source: ModelFiles | str) -> str:
    if isinstance(source, ModelFiles) and source.revision:
        return source.path
    path = printable(source if isinstance(source, str) else source.path)
    return (path.partition("?")[0] if "://" in path else path).rstrip("/").rpartition("/")[2]


def _argument(source: ModelFiles | str) -> str:
    """What a loader is given for it."""
    on_hub = isinstance(source, ModelFiles) and source.revision
    return repr(_name(source) if on_hub else f"path/to/{_name(source)}")


def _loading(job: Job, family: Family, folder: Path) -> Iterator[str]:
    """The lines that make `pipeline`. There are none for the export of another package's method."""
    parts, single, name = family.parts, family.parts.single, family.pipeline_class().__name__
    if (folder / "model_index.json").exists():
        yield "pipeline = diffusers.DiffusionPipeline.from_pretrained(model, dtype=dtype).to(device)"
        return
    if not (family.control or (folder / LORA_FILE).exists()):
        return
    given, denoiser = "dtype=dtype", family.denoiser_folder
    yield f"base = {_argument(family.files)}"
    if job.model.vae and (vae := parts.replaced.get("vae")):
        if isinstance(vae, tuple):
            options = {"subfolder": vae[1], "revision": vae[0].revision}
            call = f"from_pretrained({_argument(vae[0])}, " + "".join(f"{k}={v!r}, " for k, v in options.items() if v)
        else:
            call = f'from_single_file({_argument(vae.location.uri)}, config=base, subfolder="vae", '
        yield f"vae = diffusers.{parts.index['vae'][1]}.{call}dtype=dtype)"
        given = f"vae=vae, {given}"
    if family.control == "pixels":
        yield "controlnet = diffusers.ControlNetModel.from_pretrained(model, dtype=dtype)"
        name, given = name.replace("Pipeline", "ControlNetPipeline"), f"controlnet=controlnet, {given}"
    if single and "text_encoder" in parts.replaced:
        yield f"pipeline = diffusers.{name}.from_single_file({_argument(single.location.uri)}, config=base, {given})"
    else:
        if single:
            load = f"diffusers.{parts.index[denoiser][1]}.from_single_file({_argument(single.location.uri)}"
            yield f'{denoiser} = {load}, config=base, subfolder="{denoiser}", dtype=dtype)'
            given = f"{denoiser}={denoiser}, {given}"
        revision = f"revision={family.files.revision!r}, " if family.files.revision else ""
        loader = name if hasattr(family.pipeline_class(), "from_single_file") else "DiffusionPipeline"
        yield f"pipeline = diffusers.{loader}.from_pretrained(base, {revision}{given})"
    if job.model.prediction != "auto":
        scheduler, prediction = "pipeline.scheduler", f"prediction_type={job.model.prediction!r}"
        yield f"{scheduler} = {scheduler}.from_config({scheduler}.config, {prediction})"
    for merged in parts.merged:
        yield f"pipeline.load_lora_weights({_argument(merged.location.uri)})  # it was part of the base in training"
        yield from ("pipeline.fuse_lora()", "pipeline.unload_lora_weights()")
    if not family.control:
        yield f'pipeline.load_lora_weights(model, weight_name="{LORA_FILE}")'
    yield "pipeline.to(device)"
    if family.control == "latents":
        yield "from orchestrator.models.families.pixart_control import PixArtControlNet, PixArtControlNetPipeline"
        yield "controlnet = PixArtControlNet.from_pretrained(model, dtype=dtype).to(device)"
        yield "pipeline = PixArtControlNetPipeline(pipeline, controlnet)"


def _drawing(job: Job, family: Family, prompt: str) -> Iterator[str]:
    side, arguments = job.data.resolutions[0], []
    if family.captioned:
        options = {"prompt": [prompt], "width": side, "height": side}
        options |= {"num_inference_steps": job.validation.inference_steps}
        options |= family.sampling_options(1, float(job.validation.guidance_scale))
        arguments = [f"{key}={value!r}" for key, value in options.items()]
    else:
        arguments = [f"num_inference_steps={job.validation.inference_steps}"]
    if family.control:
        arguments.append(f'image=diffusers.utils.load_image("control.png").resize(({side}, {side}))')
    yield from ("image = pipeline(", *(f"    {one}," for one in arguments), ").images[0]", 'image.save("sample.png")')


def _settings(job: Job) -> Iterator[tuple[str, object]]:
    model, train = job.model, job.train
    if model.method == "lora":
        lora = model.lora
        yield "LoRA", f"rank {lora.rank}, alpha {lora.alpha or lora.rank:g}" + ", with CLIP" * lora.text_encoder
        if lora.targets != "auto":
            yield "Layers", ", ".join(_code(printable(one)) for one in lora.targets)
        if lora.init:
            yield "Started from the LoRA", _code(_name(lora.init))
    if model.merge:
        yield "LoRAs merged into the base", ", ".join(_code(_name(one)) for one in model.merge)
    if model.vae:
        yield "VAE, in place of the base's", _code(_name(model.vae))
    if model.quantize != "none":
        yield "Base quantised to", model.quantize
    if kinds := sorted({one.conditioning for one in job.data.sets if one.conditioning}):
        yield "Control images", ", ".join(kinds)
    yield "Resolution", ", ".join(map(str, job.data.resolutions))
    yield "Batch size", train.batch_size
    warmup = f", after {train.warmup_steps:,} steps of warm-up" if train.warmup_steps else ""
    yield "Learning rate", f"{train.learning_rate:g}, {train.lr_schedule}{warmup}"
    yield "Optimiser", train.optimizer
    yield "Loss", train.loss if train.loss in BUILT_IN else "a custom function"
    if train.ema_decay:
        yield "Moving average's decay", train.ema_decay
    yield "Seed", train.seed
