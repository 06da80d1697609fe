"""The model card: README.md beside exported weights, in the form that the Hugging Face Hub reads.

People publish it. So it names hub models, and of anything else only the last part of its path.
"""

import hashlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from orchestrator.job import Job
from orchestrator.job.loss import BUILT_IN
from orchestrator.models import recipe_notes
from orchestrator.models.families.modular import ModularFamily
from orchestrator.models.family import Family
from orchestrator.models.io import expert_files
from orchestrator.models.io.factors import TITLES
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.lora_header import METADATA, LoraHeader
from orchestrator.models.io.parts import LORA_FILE
from orchestrator.models.method import Method
from orchestrator.models.sampling import longest_clip
from orchestrator.text import printable

FILE = "README.md"
_MARK = b"<!-- Written by orchestrator, which replaces this card only while it is unedited: "
_THROUGH_PEFT = """
# Most pipelines' load_lora_weights does not read a {title}, so peft adds it.
import json, os
import huggingface_hub, peft, safetensors

name = "{file}"
path = os.path.join(model, name) if os.path.isdir(model) else huggingface_hub.hf_hub_download(model, name)
with safetensors.safe_open(path, "pt") as file:
    settings = json.loads(file.metadata()["{notes}"])
    tensors = {{key: file.get_tensor(key) for key in file.keys()}}

def under(start, items):
    return {{key.removeprefix(start): one for key, one in items.items() if key.startswith(start)}}

for part in {parts}:
    module, weights = {module}, under(f"{{part}}.", tensors)
    if not hasattr(module, "text_model"):
        weights = {{key.removeprefix("text_model."): one for key, one in weights.items()}}
    peft.inject_adapter_in_model(peft.{title}Config(**under(f"{{part}}.", settings)), module)
    peft.set_peft_model_state_dict(module.eval(), weights)
"""


def write_card(job: Job, method: Method, step: int, folder: Path) -> None:
    """Into a folder that `method` has exported to. `job` is resolved."""
    family, is_pipeline = method.family, (folder / "model_index.json").exists()
    if (folder / FILE).exists():  # another package's method has written its own
        return
    triggers = _triggers(job) if family.captioned else []
    task = "text-to-image" if family.captioned else "unconditional-image-generation"
    task = "image-to-image" if _edits(job, family) else task
    if family.frame_multiple:
        task = "image-to-video" if _animates(family) else "text-to-video"
    is_adapter = _has_adapter(folder) or job.model.method == "controlnet"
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
        + (f" The {method.title} is merged into this pipeline." if is_pipeline and job.model.method == "lora" else ""),
    ]
    if triggers:
        parts += ["## Trigger words", "\n".join(f"- {_code(one)}" for one in triggers)]
    if loading := list(_loading(job, family, folder)):
        head = ["import torch", "import diffusers", "", 'device = "cuda" if torch.cuda.is_available() else "cpu"']
        half = 'torch.bfloat16 if device == "cuda" else torch.float32' if family.captioned else "torch.float32"
        code = [*head, f"dtype = {half}", 'model = "path/to/this/model"  # or its name on the hub', *loading]
        code += recipe_notes.loading(family, job.model, has_scheduler=is_pipeline)
        if family.frame_multiple:
            code += _drawing_video(job, family, triggers[0] if triggers else "a video")
            if _animates(family):  # that pipeline fails without ftfy
                code[:2] = ["# pip install av ftfy", *code[:2], "from PIL import ImageOps"]
            else:
                code.insert(0, "# pip install av")
        else:
            code += _drawing(job, family, triggers[0] if triggers else "a photograph")
        parts += ["## Use", "\n".join(["```python", *code, "```"])]
    parts += recipe_notes.advice(family, job.model)
    parts += ["## Training", "\n".join(f"- {name}: {value}" for name, value in _settings(job))]
    body = ("\n\n".join(parts) + "\n\n").encode()
    (folder / FILE).write_bytes(body + _signature(body))


def is_edited(card: bytes | None) -> bool:
    """Whether there is one that is not as `write_card` left it."""
    body, mark, rest = (card or b"").rpartition(_MARK)
    return bool(card) and mark + rest != _signature(body)


def _signature(body: bytes) -> bytes:
    return _MARK + hashlib.sha256(body).hexdigest()[:16].encode() + b" -->\n"


def _has_adapter(folder: Path) -> bool:
    return any((folder / name).exists() for name in expert_files.EVERY_NAME)


def _into(part: str) -> str:
    return ", load_into_transformer_2=True" * (part == "transformer_2")


def _edits(job: Job, family: Family) -> bool:
    return family.needs_references or any(one.references for one in job.data.sets)


def _animates(family: Family) -> bool:
    """Whether a video model was trained on first frames."""
    return "image" in inspect.signature(family.pipeline_class().__call__).parameters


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
    by_index = name if family.frame_multiple else "DiffusionPipeline"  # a video model may have one for each task
    if (folder / "model_index.json").exists() and isinstance(family, ModularFamily):
        yield from (*family.loading_code("model"), "pipeline.to(device)")
        return
    if (folder / "model_index.json").exists():
        yield f"pipeline = diffusers.{by_index}.from_pretrained(model, dtype=dtype).to(device)"
        return
    if not (family.control or _has_adapter(folder)):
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
    if isinstance(family, ModularFamily):
        yield from family.loading_code("base", family.files.revision, with_vae=bool(job.model.vae))
    elif single and "text_encoder" in parts.replaced:
        yield f"pipeline = diffusers.{name}.from_single_file({_argument(single.location.uri)}, config=base, {given})"
    else:
        if single:
            load = f"diffusers.{parts.index[denoiser][1]}.from_single_file({_argument(single.location.uri)}"
            yield f'{denoiser} = {load}, config=base, subfolder="{denoiser}", dtype=dtype)'
            given = f"{denoiser}={denoiser}, {given}"
        revision = f"revision={family.files.revision!r}, " if family.files.revision else ""
        loader = name if hasattr(family.pipeline_class(), "from_single_file") else by_index
        yield f"pipeline = diffusers.{loader}.from_pretrained(base, {revision}{given})"
    if job.model.prediction != "auto":
        scheduler, prediction = "pipeline.scheduler", f"prediction_type={job.model.prediction!r}"
        yield f"{scheduler} = {scheduler}.from_config({scheduler}.config, {prediction})"
    for merged in parts.merged:
        path, remark = _argument(merged.location.uri), "# it was part of the base in training"
        if LoraHeader.read(family, merged).types - {"lora"}:  # diffusers would refuse it, or drop its magnitudes
            yield from (
                "from orchestrator.models.io.adapters import merge_file",
                f"merge_file(pipeline, {path})  {remark}",
            )
            continue
        part = expert_files.part_for(family, merged)
        yield f"pipeline.load_lora_weights({path}{_into(part)})  {remark}"
        yield f"pipeline.fuse_lora(components=[{part!r}])" if family.experts else "pipeline.fuse_lora()"
        yield "pipeline.unload_lora_weights()"
    files = {one.part: expert_files.NAMES[one.name] for one in family.trained_experts} or {denoiser: LORA_FILE}
    for part, file in () if family.control else files.items():
        if job.model.lora.type in ("lokr", "loha"):
            adapted = [expert_files.as_in_files(part), *(family.clip_parts if family.trains_clips else ())]
            module, title = f"pipeline.{part}" if family.experts else "getattr(pipeline, part)", job.model.lora.type
            yield _THROUGH_PEFT.format(title=TITLES[title], file=file, notes=METADATA, parts=adapted, module=module)
        else:
            yield f'pipeline.load_lora_weights(model, weight_name="{file}"{_into(part)})'
    yield "pipeline.to(device)"
    if family.control == "latents":
        yield "from orchestrator.models.families.pixart_control import PixArtControlNet, PixArtControlNetPipeline"
        yield "controlnet = PixArtControlNet.from_pretrained(model, dtype=dtype).to(device)"
        yield "pipeline = PixArtControlNetPipeline(pipeline, controlnet)"


def _drawing(job: Job, family: Family, prompt: str) -> Iterator[str]:
    side, arguments = job.data.resolutions[0], []
    if is_modular := isinstance(family, ModularFamily):
        yield f"pipeline.update_components(guider=pipeline.guider.new(guidance_scale={job.validation.guidance_scale}))"
    if family.captioned:
        options: dict[str, object] = {"prompt": prompt if is_modular else [prompt], "width": side, "height": side}
        options |= {"num_inference_steps": job.validation.inference_steps}
        options |= family.sampling_options(1, float(job.validation.guidance_scale))
        arguments = [f"{key}={value!r}" for key, value in options.items()]
    else:
        arguments = [f"num_inference_steps={job.validation.inference_steps}"]
    if family.control:
        arguments.append(f'image=diffusers.utils.load_image("control.png").resize(({side}, {side}))')
    if _edits(job, family):
        arguments.append('image=diffusers.utils.load_image("reference.png")')
        if "max_area" in inspect.signature(family.pipeline_class().__call__).parameters:  # or it draws at 1024 px
            arguments.append(f"max_area={side * side}")
    yield from ("image = pipeline(", *(f"    {one}," for one in arguments), ").images[0]", 'image.save("sample.png")')


def _drawing_video(job: Job, family: Family, prompt: str) -> Iterator[str]:
    side, (frames, fps) = job.data.resolutions[0], longest_clip(job)
    frames = frames if frames > 1 else max(family.frame_counts)  # one that learnt from stills still draws videos
    options: dict[str, object] = {"prompt": prompt, "width": side, "height": side, "num_frames": frames}
    options |= {"num_inference_steps": job.validation.inference_steps}
    options |= family.sampling_options(1, float(job.validation.guidance_scale))
    arguments = [f"{key}={value!r}" for key, value in options.items()]
    if _animates(family):
        yield f'first = ImageOps.fit(diffusers.utils.load_image("first-frame.png"), ({side}, {side}))'
        arguments.append("image=first")
    yield from ("frames = pipeline(", *(f"    {one}," for one in arguments), ").frames[0]")
    yield f'diffusers.utils.encode_video(frames, fps={max(1, round(fps))}, output_path="sample.mp4")'


def _settings(job: Job) -> Iterator[tuple[str, object]]:
    model, train = job.model, job.train
    if model.method == "lora":
        lora = model.lora
        sizes = f"rank {lora.rank}, alpha {lora.alpha or lora.rank:g}"
        sizes += f", factor {lora.lokr_factor}" if lora.lokr_factor else ""
        yield TITLES[lora.type], sizes + ", with CLIP" * lora.text_encoder
        if lora.conv_rank:
            yield "Convolutions", f"rank {lora.conv_rank}, alpha {lora.conv_alpha or lora.conv_rank:g}"
        for name, patterns in (("Other ranks", lora.rank_pattern), ("Other alphas", lora.alpha_pattern)):
            if patterns:
                yield name, ", ".join(f"{value:g} for {_code(printable(one))}" for one, value in patterns.items())
        if lora.targets != "auto":
            yield "Layers", ", ".join(_code(printable(one)) for one in lora.targets)
        if lora.init:
            yield "Started from the LoRA", _code(_name(lora.init))
    if model.expert != "both":
        yield "Expert", model.expert
    if model.merge:
        yield "LoRAs merged into the base", ", ".join(_code(_name(one)) for one in model.merge)
    if model.vae:
        yield "VAE, in place of the base's", _code(_name(model.vae))
    if model.quantize != "none":
        yield "Base quantised to", model.quantize
    if kinds := sorted({one.conditioning for one in job.data.sets if one.conditioning}):
        yield "Control images", ", ".join(kinds)
    if any(one.references for one in job.data.sets):
        yield "Samples", "with reference pictures"
    if floors := sorted({one.mask_floor for one in job.data.sets if one.mask}):
        yield "Masked loss", f"with a weight of {' or '.join(f'{one:g}' for one in floors)} outside the masks"
    yield "Resolution", ", ".join(map(str, job.data.resolutions))
    if job.data.frame_counts:
        rates = " or ".join(f"{one:g}" for one in sorted({one.frame_rate for one in job.data.sets}))
        yield "Frames", ", ".join(map(str, job.data.frame_counts)) + f", at {rates} a second" * job.data.has_clips
    yield "Batch size", train.batch_size
    warmup = f", after {train.warmup_steps:,} steps of warm-up" if train.warmup_steps else ""
    yield "Learning rate", f"{train.learning_rate:g}, {train.lr_schedule}{warmup}"
    if train.lr_schedule == "cosine_with_restarts":
        yield "Cycles", train.lr_cycles
    if train.lr_floor and train.lr_schedule != "constant":
        yield "Floor, as a share of the rate", train.lr_floor
    if model.lora.text_encoder and (own := train.text_encoder_learning_rate):
        yield "CLIP's learning rate", " and ".join(f"{one:g}" for one in (own if isinstance(own, tuple) else [own]))
    if train.timestep_range != (0, 1):
        yield "Noise levels", "{:g} to {:g}".format(*train.timestep_range)
    yield "Optimiser", train.optimizer
    yield "Loss", train.loss if train.loss in BUILT_IN else "a custom function"
    if train.ema_decay:
        yield "Moving average's decay", train.ema_decay
    yield "Seed", train.seed
