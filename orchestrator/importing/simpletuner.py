"""SimpleTuner's config.json, config.toml or config.env, with the multidatabackend.json that it names."""

import math
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from orchestrator.importing import adapters, clips, data_sets, prompts, simpletuner_lycoris
from orchestrator.importing.config import Config, options, pairs, read
from orchestrator.importing.data_sets import Imported
from orchestrator.importing.draft import FLOWS, GUIDED, LIKE_FLUX, UNETS, WANS, Draft
from orchestrator.importing.notes import Kind
from orchestrator.text import redact

TITLE = "SimpleTuner"
NEUTRAL = {
    "probability": 1, "resume_from_checkpoint": "latest", "aspect_bucket_rounding": 2, "lora_init_type": "default",
    "data_backend_sampling": "auto-weighting", "peft_lora_mode": "standard", "flux_guidance_mode": "constant",
    "aspect_bucket_alignment": 64, "base_model_default_dtype": "bf16", "disable_bucket_pruning": True, "d_coef": 1,
    "multiplier": 1, "masked_loss_probability": 1, "conditioning_multidataset_sampling": "random",
}  # fmt: skip
_FAMILIES = {
    "sd1x": "sd", "sd2x": "sd", "legacy": "sd", "sdxl": "sdxl", "sd3": "sd3", "flux": "flux", "flux2": "klein",
    "pixart": "pixart", "pixart_sigma": "pixart", "sana": "sana", "qwen_image": "qwen", "z_image": "zimage",
    "krea2": "krea2", "chroma": "chroma", "ernie": "ernie", "wan": "wan",
}  # fmt: skip
# By model_flavour. The first of each is the default.
_BASES = {
    "sd1x": {"dreamshaper": "Lykon/dreamshaper-8", "1.5": "stable-diffusion-v1-5/stable-diffusion-v1-5"},
    "sdxl": {"base-1.0": "stabilityai/stable-diffusion-xl-base-1.0"},
    "sd3": {name: f"stabilityai/stable-diffusion-3.5-{name}" for name in ("medium", "large")},
    "flux": {
        "krea": "black-forest-labs/FLUX.1-Krea-dev",
        **{name: f"black-forest-labs/FLUX.1-{name}" for name in ("dev", "schnell")},
        "kontext": "black-forest-labs/FLUX.1-Kontext-dev",
    },
    "flux2": {
        **{f"klein-{size}b": f"black-forest-labs/FLUX.2-klein-base-{size}B" for size in (9, 4)},
        "dev": "black-forest-labs/FLUX.2-dev",
    },
    "qwen_image": {
        "v2.0": "Qwen/Qwen-Image-2512",
        "v1.0": "Qwen/Qwen-Image",
        "edit-v1": "Qwen/Qwen-Image-Edit",
        **dict.fromkeys(("edit-v2", "edit-v2+"), "Qwen/Qwen-Image-Edit-2509"),
        "edit-v3": "Qwen/Qwen-Image-Edit-2511",
    },
    "krea2": {name: f"krea/Krea-2-{name.title()}" for name in ("raw", "turbo")},
    "chroma": {name.lower(): f"lodestones/Chroma1-{name}" for name in ("Base", "HD", "Flash")},
    "ernie": {"base": "baidu/ERNIE-Image", "turbo": "baidu/ERNIE-Image-Turbo"},
    "wan": {
        **{f"t2v-480p-{size}b-2.1": f"Wan-AI/Wan2.1-T2V-{size}B-Diffusers" for size in (1.3, 14)},
        "i2v-14b-2.1": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        "i2v-14b-2.1-720p": "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
        **dict.fromkeys(("i2v-14b-2.2-high", "i2v-14b-2.2-low"), "Wan-AI/Wan2.2-I2V-A14B-Diffusers"),
        "ti2v-5b-2.2": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    },
    "z_image": {
        **dict.fromkeys(("turbo-ostris-v2", "turbo"), "Tongyi-MAI/Z-Image-Turbo"),
        "base": "Tongyi-MAI/Z-Image",
    },
}
_VARIABLES = {
    "resume_checkpoint": "resume_from_checkpoint", "dataloader_config": "data_backend_config",
    "training_seed": "seed", "minimum_resolution": "minimum_image_size", "max_num_steps": "max_train_steps",
    "num_epochs": "num_train_epochs", "checkpointing_limit": "checkpoints_total_limit",
    "hub_model_name": "hub_model_id", "model_name": "pretrained_model_name_or_path", "lr_schedule": "lr_scheduler",
    "push_checkpoints": "push_checkpoints_to_hub", "training_num_processes": "num_processes",
    "training_num_machines": "num_machines",
}  # fmt: skip
_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_CONTEXT = ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
_FLUX_TARGETS = {
    "all": _ATTENTION + _CONTEXT,
    "mmdit": _ATTENTION + _CONTEXT,
    "context": _CONTEXT,
    "context+ffs": [*_CONTEXT, r"ff_context\..*"],
    "all+ffs": [*_ATTENTION, *_CONTEXT, r"ff(_context)?\..*", "proj_mlp", "proj_out"],
    "ai-toolkit": ["all-linear"],
    "tiny": [r"single_transformer_blocks\.(7|20)\.proj_out"],
    "nano": [r"single_transformer_blocks\.7\.proj_out"],
}
_PROMPT_KEYS = {
    "negative_prompt": "validation_negative_prompt", "seed": "validation_seed seed",
    "inference_steps": "validation_num_inference_steps", "guidance_scale": "validation_guidance",
}  # fmt: skip


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Its keys come with or without their dashes, and in config.env as variables."""
    values = {_VARIABLES.get(key.lower(), key.lower()) if key.isupper() else key: one for key, one in values.items()}
    extra = options(values.pop("trainer_extra_args", None))
    return {key.lstrip("-").replace("-", "_"): one for key, one in values.items()} | extra


def recognises(values: dict[str, Any]) -> bool:
    return bool(_plain(values).keys() & {"model_family", "data_backend_config"})


def convert(values: dict[str, Any], file: Path, draft: Draft) -> Config:
    config = Config(_plain(values), file)
    _model(draft, config)
    each = config.whole("train_batch_size", default=4, least=1)
    accumulation = config.whole("gradient_accumulation_steps", default=1, least=1)
    cited = config.cite("train_batch_size") + config.cite("gradient_accumulation_steps") * (accumulation > 1)
    draft.batch(cited, each, accumulation, config.whole("num_processes"))
    _data(draft, config)
    if steps := config.whole("max_train_steps"):
        draft["train.steps"] = steps
    else:
        draft["train.epochs"] = config.whole("num_train_epochs", default=1, least=1)
    _optimizer(draft, config)
    _loss(draft, config)
    if config.flag("train_text_encoder"):
        rates = [rate] if (rate := config.number("text_encoder_lr")) else []
        draft.text_encoder(config.cite("train_text_encoder", "text_encoder_lr"), rates)
    draft["train.checkpoint_every"] = config.whole("checkpoint_step_interval", "checkpointing_steps") or None
    draft["train.keep_checkpoints"] = config.whole("checkpoints_total_limit") or None
    if epochs := config.number("checkpoint_epoch_interval"):
        draft.every_epochs("train.snapshot_every", config.cite("checkpoint_epoch_interval"), epochs)
    _samples(draft, config)
    draft.trackers(config, "report_to", "tracker_project_name")
    config.ignore(r"num_train_epochs|text_encoder_lr|lycoris_config|lora_(rank|alpha|dropout|type)|accelerate_.*")
    return config


def _model(draft: Draft, config: Config) -> None:
    # Before model_family, each family had a switch.
    switched = [name for name in ("flux", "sd3", "pixart_sigma", "kolors", "legacy") if config.flag(name)]
    switched += ["sd3"] if config.flag("stable_diffusion_3") else []
    name = config.text("model_family", default=switched[0] if switched else "sdxl")
    bases = _BASES.get(name, {})
    flavour = config.text("model_flavour", default=next(iter(bases), ""))
    if name not in _FAMILIES or flavour.startswith("refiner") or (name == "wan" and flavour not in bases):
        what = f"{name} {flavour}" if name in _FAMILIES else name
        raise draft.cannot_train(config.cite("model_family", "model_flavour"), what)
    if config.flag("krea2_reference_latents") and name == "krea2":
        raise draft.cannot_train(config.cite("krea2_reference_latents"), "Krea 2 as an editor")
    draft.family = "flux2" if (name, flavour) == ("flux2", "dev") else _FAMILIES[name]
    if name == "wan":
        _wan(draft, config, flavour)
    draft.is_editor, is_lora = (
        flavour.startswith(("kontext", "edit")),
        "lora" in config.text("model_type", default="full"),
    )
    if (has_control := config.flag("controlnet")) and (is_lora or draft.family not in (*UNETS, "pixart")):
        raise draft.cannot_train(config.cite("controlnet", "model_type"), "a ControlNet as a LoRA, or of this family")
    method = draft.method("controlnet" if has_control else "lora" if is_lora else "full")
    draft.base(config, "pretrained_model_name_or_path", default=bases.get(flavour, ""))
    if draft.family in ("zimage", "ernie") and "turbo" in str(draft["model.path"]).lower():
        reason = "No helping adapter is loaded, so the distilled model loses its speed in training. Train its base."
        draft.note(Kind.MAJOR, config.cite("model_flavour"), reason)
    draft["model.revision"] = config.text("revision")
    draft["model.vae"] = draft.path(config, "pretrained_vae_model_name_or_path", "vae_path", may_be_on_hub=True)
    if draft.family not in FLOWS:
        draft["model.prediction"] = config.text("prediction_type")
    if config.flag("rescale_betas_zero_snr") or draft.family == "sd":  # for which SimpleTuner turns it on
        draft.zero_terminal_snr(config.cite("rescale_betas_zero_snr"))
    if (precision := config.text("base_model_precision", default="no_change")) != "no_change":
        draft.quantize(config.cite("base_model_precision"), precision)
    for key in [key for key in config.values if re.fullmatch(r"text_encoder_\d_precision", key)]:
        if config.text(key, default="no_change") != "no_change":
            draft.note(Kind.MINOR, config.cite(key), "The text encoders are not quantised.")
    if method != "lora":
        return
    draft["model.lora.init"] = draft.path(config, "init_lora")
    if config.text("lora_type", default="standard").lower() == "lycoris":
        simpletuner_lycoris.convert(draft, config)
        return
    adapters.choose(draft, [], "dora" if config.flag("use_dora") else "lora")
    targets = None if draft.family in ("klein", "flux2") else _ATTENTION
    if draft.family in LIKE_FLUX and not (targets := _FLUX_TARGETS.get(config.text("flux_lora_target", default="all"))):
        draft.note(Kind.MAJOR, config.cite("flux_lora_target"), "The usual layers are adapted. Set model.lora.targets.")
    rank = config.whole("lora_rank", default=16, least=1)
    draft.lora(config, rank, config.number("lora_alpha") or rank, "lora_alpha", targets)
    draft["model.lora.dropout"] = config.number("lora_dropout", default=0.1) or None


def _wan(draft: Draft, config: Config, flavour: str) -> None:
    draft.family, draft.needs_first_frame = "wan5b" if "5b" in flavour else "wan", flavour.startswith("i2v")
    if (stage := flavour.rpartition("-")[2]) in ("high", "low"):
        draft["model.expert"] = f"{stage}_noise"
        draft.note(
            Kind.CONVERTED, config.cite("model_flavour"), f"The expert that diffusers runs at {stage} noise trains."
        )


def _frames(draft: Draft, config: Config, backend: Config) -> int:
    reason = (
        "SimpleTuner takes a video's first frames, at its own rate. Here it is resampled to data.fps, and a long one "
        "gives up to data.clip_variants clips."
    )
    draft.note(Kind.MINOR, backend.cite("video.num_frames"), reason)
    frames = backend.whole("video.num_frames", least=1) or 5 * config.whole("framerate", default=15, least=1)
    if backend.whole("video.min_frames") > frames or backend.is_on("video.max_frames"):
        reason = "Every video that fills a clip is used, whatever its length."
        draft.note(Kind.MINOR, backend.cite("video.min_frames", "video.max_frames"), reason)
    backend.ignore(r"video\.(is_i2v|bucket_strategy|frame_interval)")
    return clips.frames_of(draft, backend.cite("video.num_frames"), frames)


def _data(draft: Draft, config: Config) -> None:
    written, backends = config.text("data_backend_config", default="config/multidatabackend.json"), []
    if file := config.referenced(written):
        listed = read(file)
        backends = config.listed(listed.get("datasets") if isinstance(listed, dict) else listed, "datasets", file)
    else:
        reason = "This file was not found. It has the data: put it beside the config, and import again."
        draft.note(Kind.TO_DO, config.cite("data_backend_config"), reason)
    found: dict[str, list[Imported]] = {"image": [], "eval": []}
    by_id = {str(one.peek("id")): one for one in backends}
    videos = list[Config]()
    for backend in backends:
        kind = backend.text("dataset_type", default="image")
        if is_video := kind == "video" and draft.family in WANS:
            kind = "image"
        if backend.flag("disabled", "disable"):
            backend.ignore()
        elif kind.endswith("_embeds"):
            backend.ignore("(?!caption_filter_list).*")  # which rewrites the captions
        elif kind in ("video", "audio"):
            raise draft.cannot_train(backend.cite("dataset_type"), f"on {kind}")
        elif kind in found and (
            one := _data_set(draft, config, backend, draft.given_path if kind == "image" else None)
        ):
            if is_video:
                one.options["frames"] = _frames(draft, config, backend)
                videos.append(backend)
            elif draft.family in WANS and kind == "image":
                one.without_videos(draft, backend.cite("dataset_type"))
            found[kind].append(one)
            _pair(draft, config, backend, by_id, one)
        elif kind not in found:
            if not any(str(backend.peek("id")) in _named_by(one) for one in backends):
                reason = "No data set names this one in its conditioning_data, so it is left out."
                draft.note(Kind.MAJOR, backend.cite("id", "dataset_type", "conditioning_type"), reason)
            backend.ignore()
    if draft["model.method"] == "controlnet" and not all(one.options.get("control") for one in found["image"]):
        draft.note(Kind.TO_DO, config.cite("controlnet"), "Set data.control or data.conditioning for the ControlNet.")
    if draft.family == "wan5b":
        cited = [key for one in videos for key in one.cite("video.is_i2v")]
        clips.task(draft, cited, [one.flag("video.is_i2v") for one in videos])
    data_sets.held_out(draft, found["eval"])
    data_sets.combine(draft, found["image"])
    draft["data.caption_dropout"] = config.number("caption_dropout_probability", default=0.1) or None
    if not found["image"]:
        side = config.number("resolution")
        draft["data.resolution"] = data_sets.side_of(draft, config.cite("resolution"), side) if side >= 8 else None
    config.ignore("resolution(_type)?|caption_strategy|instance_prompt")


def _named_by(backend: Config) -> list[str]:
    named = backend.take("conditioning_data") or []
    return list(map(str, named if isinstance(named, list) else [named]))


def _pair(draft: Draft, config: Config, backend: Config, by_id: dict[str, Config], found: Imported) -> None:
    """Give a data set the control images, masks and references of those that it names."""
    references = []
    for other in filter(None, map(by_id.get, _named_by(backend))):
        kind = str(other.peek("conditioning_type"))
        if other.is_on("disabled", "disable"):
            continue
        if kind in ("mask", "segmentation"):
            found.options["mask"] = _location(draft, other)
            if kind == "segmentation":
                reason = "A mask's greys are weights here, where SimpleTuner trains all that is not black."
                draft.note(Kind.MINOR, other.cite("conditioning_type"), reason)
        elif draft["model.method"] == "controlnet":
            found.options["control"] = _location(draft, other)
        elif draft.takes_references:
            references.append(_location(draft, other))
        else:
            draft.note(Kind.MAJOR, other.cite("id", "conditioning_type"), "This model takes no references.")
        if other.peek("type") == "huggingface":
            reason = "Pairs are found in a folder, or in a column of the same data set. Give one in place of this name."
            draft.note(Kind.TO_DO, other.cite("dataset_name"), reason)
    key = "conditioning_multidataset_sampling"
    if references[1:] and config.text(key, default="random") == "random":
        reason = "Each sample has the first of its references, where SimpleTuner drew one. data.references takes all."
        draft.note(Kind.MAJOR, config.cite(key), reason)
        references = references[:1]
    found.options["references"] = references
    if made := [key for key in backend.values if re.fullmatch(r"conditioning(\..*)?", key) and draft.takes_references]:
        reason = "References are not computed from the pictures. Write them to a folder, and set data.references."
        draft.note(Kind.TO_DO, backend.cite(*made), reason)


def _location(draft: Draft, backend: Config, is_replaced: bool = False) -> str:
    kind = backend.text("type", default="local")
    if kind == "huggingface":
        return backend.text("dataset_name")
    if kind != "aws":
        return draft.path(backend, "csv_file" if kind == "csv" else "instance_data_dir", is_replaced=is_replaced)
    query = {
        "endpoint_override": backend.text("aws_endpoint_url").rstrip("/"),
        "region": backend.text("aws_region_name"),
    }
    written = urlencode({key: redact(one) for key, one in query.items() if one}, safe=":/*@")
    path = f"s3://{backend.text('aws_bucket_name')}/{backend.text('aws_data_prefix')}".rstrip("/")
    return f"{path}?{written}" if written else path


def _data_set(draft: Draft, config: Config, backend: Config, replaced_by: str | None) -> Imported | None:
    def at(key: str) -> Config:
        return backend if backend.peek(key) is not None else config

    if not (path := _location(draft, backend, replaced_by is not None)):
        draft.note(Kind.TO_DO, backend.cite("id", "type"), "This data set is left out. Add it to data.path.")
        return None
    crops, size = backend.flag("crop"), at("resolution").number("resolution", default=1024)
    is_square = crops and backend.text("crop_aspect", default="square") == "square"
    own: dict[str, Any] = {
        "path": path,
        "repeats": backend.whole("repeats") + 1,
        "regularization": backend.flag("is_regularisation_data", "is_regularization_data"),
        "crop": "random" if crops and backend.text("crop_style", default="random") == "random" else "center",
        "max_aspect": 1 if is_square else None,
    }
    if own["repeats"] > 1:
        draft.note(Kind.CONVERTED, backend.cite("repeats"), "SimpleTuner's repeats are in addition to the first draw.")
    if own["regularization"]:
        reason = "These images are learnt, in half of the draws. SimpleTuner's target there is the base's prediction."
        draft.note(Kind.MAJOR, backend.cite("is_regularisation_data", "is_regularization_data"), reason)
    if crops and backend.peek("crop_style") in ("corner", "face"):
        draft.note(Kind.MINOR, backend.cite("crop_style"), "Images are cropped at their centre.")
    backend.ignore("crop_(style|aspect)|text_embeds|image_embeds|hash_filenames|ignore_epochs")
    measure = at("resolution_type").text("resolution_type", default="pixel_area")
    if measure == "pixel" and not is_square:
        reason = "The resolution is the side of a square with as many pixels, and not the shorter side."
        draft.note(Kind.MINOR, at("resolution_type").cite("resolution_type"), reason)
    cited = at("resolution").cite("resolution")
    if measure == "area":  # in megapixels
        size = max(1, round(math.sqrt(abs(size)) * 1000 / 64)) * 64
        draft.note(Kind.CONVERTED, cited, "From megapixels to the side of a square.")
    found = Imported(backend.cite("id"), own, [data_sets.side_of(draft, cited, size)], replaced_by)
    if backend.peek("type") == "huggingface":
        own |= {"kohya_folders": True, "split": backend.text("split"), "subset": backend.text("dataset_config")}
        own |= {key: backend.text(key, f"huggingface.{key}") for key in ("caption_column", "image_column")}
    elif backend.peek("type") == "csv":
        own |= {"caption_column": backend.text("csv_caption_column"), "image_column": backend.text("csv_url_column")}
        own["kohya_folders"] = True

    strategy = at("caption_strategy").text("caption_strategy", default="filename")
    cited, prompt = at("caption_strategy").cite("caption_strategy"), at("instance_prompt").text("instance_prompt")
    if at("only_instance_prompt").flag("only_instance_prompt") or strategy == "instanceprompt":
        own["default_caption"] = prompt
        found.without_caption_files(draft, cited)
        return found
    if at("prepend_instance_prompt").flag("prepend_instance_prompt"):
        own["caption_prefix"] = prompt
    if strategy == "textfile":
        own["caption_lines"] = not backend.flag("disable_multiline_split")
    elif strategy == "filename":
        found.without_file_names(draft, cited)
    elif strategy == "parquet":
        reason = "Copy the table into the images' folder, as metadata.parquet or metadata.jsonl, to be read."
        own["caption_column"] = backend.text("parquet.caption_column")
        draft.note(Kind.TO_DO, cited + backend.cite("parquet.path"), reason)
        backend.ignore(r"parquet\..*")
    return found


def _optimizer(draft: Draft, config: Config) -> None:
    name, rate = config.text("optimizer", default="adamw_bf16"), config.number("learning_rate", default=4e-7)
    if config.flag("lr_scale"):
        rate *= draft["train.batch_size"] ** (0.5 if config.flag("lr_scale_sqrt") else 1)
        draft.note(Kind.CONVERTED, config.cite("lr_scale"), "train.learning_rate is the scaled rate.")
    usual: dict[str, Any] = {} if name.startswith(("torch", "prodigy")) else {"eps": 1e-6}
    usual |= {"betas": (0.9, 0.99)} if name.startswith(("optimi", "prodigy")) else {}
    usual |= {"weight_decay": 0.0} if name == "optimi-adamw" else {}
    given = pairs(re.split(r"(?:^|,)\s*(?=\w+=)", config.text("optimizer_config"))[1:])
    if config.is_on("optimizer_beta1") and config.is_on("optimizer_beta2"):
        usual["betas"] = config.number("optimizer_beta1"), config.number("optimizer_beta2")
    name = "prodigy, without a schedule" if name == "prodigy" else name  # another algorithm than ours
    draft.optimizer(config.cite("optimizer"), name, rate, config.child(given, "optimizer_config."), **usual)
    config.ignore(r"adam_(beta\d|epsilon|weight_decay)")  # only DeepSpeed reads these

    schedule, cited = config.text("lr_scheduler", default="constant_with_warmup"), config.cite("lr_scheduler")
    if "sine" in schedule:  # a wave, whose period is lr_warmup_steps
        draft.schedule(config.cite("lr_scheduler", "lr_warmup_steps"), "wave")
    elif schedule == "polynomial":
        floor = config.number("lr_end", default=4e-7) / rate if rate else 0
        is_straight = config.number("lr_power", default=0.8) == 1
        draft.schedule(cited + config.cite("lr_power"), "linear", is_straight, floor=floor)
    else:
        draft.schedule(cited, schedule.removesuffix("_with_warmup"))
    if schedule != "constant" and "sine" not in schedule:
        draft["train.warmup_steps"] = config.whole("lr_warmup_steps") or None
    config.ignore("lr_(warmup_steps|end|power|num_cycles)|ema_.*")

    draft["train.max_grad_norm"] = limit = config.number("max_grad_norm", default=2.0)
    if config.text("grad_clip_method", default="value") == "value" and limit:
        draft["train.max_grad_norm"] = 2.0
        reason = "Gradients are clipped by their norm, at 2, and not each value alone."
        draft.note(Kind.MINOR, config.cite("grad_clip_method", "max_grad_norm"), reason)
    if config.flag("use_ema"):
        draft["train.ema_decay"] = config.number("ema_decay", default=0.995)
        if config.number("ema_update_interval") > 1:
            draft.note(Kind.MINOR, config.cite("ema_update_interval"), "The average is updated at every step.")
    draft["train.seed"] = config.whole("seed") or None
    draft.precision(config, "mixed_precision")


def _loss(draft: Draft, config: Config) -> None:
    if config.text("loss_type", default="l2") != "l2":
        draft["train.loss"], draft["train.huber_delta"] = "huber", config.number("huber_c", default=0.1)
        reason = "The job has the plain Huber loss, which turns linear at the same error at every noise level."
        draft.note(Kind.MINOR, config.cite("loss_type", "huber_schedule"), reason)
    config.ignore(r"huber_.*|snr_gamma|offset_noise|noise_offset.*|prediction_type|flux_guidance_value")
    config.ignore(r"(flow|flux)_(schedule_(auto_)?shift|sigmoid_scale)|flux_lora_target")
    if draft.family not in FLOWS:
        draft["train.min_snr_gamma"] = config.number("snr_gamma") or None
        if config.flag("offset_noise"):
            share = min(1, abs(config.number("noise_offset_probability", default=0.25)))
            draft["train.noise_offset"] = round(config.number("noise_offset", default=0.1) * math.sqrt(share), 6)
            if share < 1:
                reason = "Every step has an offset here, so train.noise_offset is lowered to the same variance."
                draft.note(Kind.MINOR, config.cite("noise_offset", "noise_offset_probability"), reason)
        return
    if draft.family in GUIDED:
        draft["model.guidance"] = config.number("flux_guidance_value", default=None)
    follows_size = config.flag("flow_schedule_auto_shift", "flux_schedule_auto_shift")
    shift = config.number("flow_schedule_shift", "flux_schedule_shift", default=0 if follows_size else 3)
    kind = "uniform" if config.flag("flow_use_uniform_schedule", "flux_use_uniform_schedule") else "logit_normal"
    draft.timesteps(kind, shift or ("auto" if follows_size else 1), 0, config.number("flow_sigmoid_scale", default=1))


def _samples(draft: Draft, config: Config) -> None:
    if config.flag("validation_disable"):
        config.ignore("validation_.*|user_prompt_library|num_validation_images")
        return
    listed = [config.text("validation_prompt")]
    if written := config.text("user_prompt_library"):
        if (file := config.referenced(written)) and isinstance(library := read(file), dict):
            listed += [str(one.get("prompt", "") if isinstance(one, dict) else one) for one in library.values()]
        else:
            reason = "This file was not found. Put its prompts in validation.prompts."
            draft.note(Kind.SAME_WEIGHTS, config.cite("user_prompt_library"), reason)
    shared, found = prompts.settings_of(config, _PROMPT_KEYS), list[dict[str, Any]]()
    if draft.family in WANS:  # SimpleTuner draws no more than 81
        frames = min(81, config.whole(key := "validation_num_video_frames") or 81)
        shared["frames"] = clips.frames_of(draft, config.cite(key), frames)
    for size in config.text("validation_resolution").split(","):
        sides = Config({"validation_resolution": size}, config.file).numbers("validation_resolution")
        own = {"width": int(sides[0]), "height": int(sides[-1])} if sides and min(sides) >= 8 else {}
        found += [{"prompt": prompt} | shared | own for prompt in listed]
    draft["validation.every"] = config.whole("validation_step_interval", "validation_steps", default=100) or None
    if epochs := config.number("validation_epoch_interval"):
        draft.every_epochs("validation.every", config.cite("validation_epoch_interval"), epochs)
    prompts.add(draft, found)
    if (images := config.whole("num_validation_images")) > 1 and draft["validation.prompts"]:
        draft["validation.images"] = images
