"""ai-toolkit's YAML or JSON, from its examples or its UI."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

from orchestrator.errors import JobError
from orchestrator.importing import adapters, clips, data_sets, prompts
from orchestrator.importing.config import Config
from orchestrator.importing.data_sets import Imported
from orchestrator.importing.draft import FLOWS, GUIDED, UNET_TRANSFORMERS, UNETS, WANS, Draft, shifted
from orchestrator.importing.notes import Kind

TITLE = "ai-toolkit"
NEUTRAL = {
    "content_or_style": "balanced", "network_weight": 1, "max_denoising_steps": 999, "num_frames": 1, "fps": 1,
    "bucket_tolerance": 64, "transformer_only": True, "switch_boundary_every": 1, "d_coef": 1, "type": "image",
}  # fmt: skip
_FAMILIES = {
    "sd1": "sd", "sd15": "sd", "sd2": "sd", "sdxl": "sdxl", "ssd": "sdxl", "vega": "sdxl", "sd3": "sd3",
    "pixart": "pixart", "pixart_sigma": "pixart", "flux": "flux", "flex1": "flux", "qwen_image": "qwen",
    "flux2_klein_4b": "klein", "flux2_klein_9b": "klein", "zimage": "zimage", "flux2": "flux2", "krea2": "krea2",
    "chroma": "chroma", "ernie_image": "ernie", "wan21": "wan", "wan21_i2v": "wan", "wan22_14b": "wan",
    "wan22_14b_i2v": "wan", "wan22_5b": "wan5b",
}  # fmt: skip
_EDITORS = {"flux_kontext": "flux", "qwen_image_edit": "qwen", "qwen_image_edit_plus": "qwen"}
_FRAMES = ("frames", "num_frames")
_ANY_LENGTH = list(range(5, 122, 4))
_FLAGS = {
    "is_v2": "sd2", "is_v3": "sd3", "is_xl": "sdxl", "is_ssd": "ssd", "is_vega": "vega", "is_pixart": "pixart",
    "is_pixart_sigma": "pixart", "is_flux": "flux", "is_auraflow": "auraflow", "is_lumina2": "lumina2",
}  # fmt: skip
_CONTROLS = ("control_path", "control_path_1", "control_path_2", "control_path_3")
_PROMPT_KEYS = {
    "prompt": "prompt", "negative_prompt": "neg n", "width": "width w", "height": "height h", "seed": "seed d",
    "inference_steps": "sample_steps steps s", "guidance_scale": "guidance_scale cfg l",
    "lora_strength": "network_multiplier m",
}  # fmt: skip


def recognises(values: dict[str, Any]) -> bool:
    return isinstance(values.get("config"), dict) and "process" in values["config"]


def convert(values: dict[str, Any], file: Path, draft: Draft) -> Config:
    name = Config(values, file).text("config.name", default="[name]")
    top = Config(json.loads(json.dumps(values, default=str).replace("[name]", json.dumps(name)[1:-1])), file)
    top.take("job")
    if not isinstance(processes := top.take("config.process"), list) or len(processes) != 1:
        raise JobError(f"{file} must list one process under config.process, as a job trains one model. Correct it.")
    config = top.child(processes[0], "")
    if config.text("type", default="sd_trainer") not in ("sd_trainer", "diffusion_trainer", "ui_trainer"):
        raise draft.cannot_train(config.cite("type"), "by another kind of process")
    _model(draft, config)

    each, passes = (max(1, config.whole(f"train.{key}", default=1)) for key in ("batch_size", "gradient_accumulation"))
    if (batches := config.whole("train.gradient_accumulation_steps", least=-1) or 1) == -1:
        batches, reason = 1, "Accumulating a whole epoch has no counterpart. Set train.batch_size and train.steps."
        draft.note(Kind.MAJOR, config.cite("train.gradient_accumulation_steps"), reason)
    cited = config.cite("train.batch_size", "train.gradient_accumulation", "train.gradient_accumulation_steps")
    draft.batch(cited, each, passes * batches)
    datasets = config.items("datasets")
    data_sets.combine(draft, [one for dataset in datasets for one in _data(draft, config, dataset)])
    if draft.family == "wan5b":
        videos = [one for one in datasets if _has_videos(one)]
        clips.task(draft, [key for one in videos for key in one.cite("do_i2v")], [one.flag("do_i2v") for one in videos])
    # Under gradient_accumulation_steps, though not under gradient_accumulation, each batch counts as a step.
    draft.steps_of("train.steps", config.cite("train.steps"), config.whole("train.steps", default=1000), batches)
    _optimizer(draft, config, batches)
    _loss(draft, config)
    _timestep_range(draft, config)
    if config.flag("train.train_text_encoder"):
        draft.text_encoder(config.cite("train.train_text_encoder"))
    draft.steps_of("train.snapshot_every", config.cite("save.save_every"), config.whole("save.save_every"), batches)
    if config.flag("train.disable_sampling"):
        config.ignore(r"sample\..*")
    else:
        _samples(draft, config, batches)
    draft.trackers(config, "logging.use_wandb", "logging.project_name")
    config.ignore(r"train\.diff_output_preservation_\w+|network\.lokr_.*|model\.(qtype.*|dtype)")
    return top


def _model(draft: Draft, config: Config) -> None:
    flagged = [key for key in _FLAGS if config.flag(f"model.{key}")]
    arch = config.text("model.arch", default=_FLAGS[flagged[0]] if flagged else "sd1").partition(":")[0]
    if arch not in _FAMILIES | _EDITORS:
        raise draft.cannot_train(config.cite("model.arch", *(f"model.{key}" for key in flagged)), arch)
    if others := [key for key in config.values if key.startswith(("adapter.", "embedding.", "decorator."))]:
        raise draft.cannot_train(config.cite(others[0]), f"an {others[0].partition('.')[0]} that is no LoRA")
    if not config.flag("train.train_unet", default=True):
        raise draft.cannot_train(config.cite("train.train_unet"), "the text encoder alone")
    if arch == "krea2" and config.is_on("model.model_kwargs.edit"):
        raise draft.cannot_train(config.cite("model.model_kwargs.edit"), "Krea 2 as an editor")
    draft.family, draft.is_editor = (_FAMILIES | _EDITORS)[arch], arch in _EDITORS
    method = draft.method("lora" if any(key.startswith("network.") for key in config.values) else "full")
    draft.base(config, "model.name_or_path")
    if draft.family in WANS:
        _wan(draft, config, arch)
    draft["model.vae"] = draft.path(config, "model.vae_path", may_be_on_hub=True)
    draft["model.merge"] = draft.path(config, "model.lora_path", may_be_on_hub=True)
    draft["model.prediction"] = "v_prediction" if config.flag("model.is_v_pred") else None
    if config.flag("model.quantize"):
        draft.quantize(config.cite("model.quantize", "model.qtype"), config.text("model.qtype", default="qfloat8"))
    if config.is_on("model.quantize_te"):
        draft.note(Kind.MINOR, config.cite("model.quantize_te"), "The text encoders are not quantised.")
    if method != "lora":
        return
    kind = adapters.choose(draft, config.cite("network.type"), config.text("network.type", default="lora"))
    is_whole = kind == "lokr" and config.flag("network.lokr_full_rank", default=True)
    rank = config.whole("network.rank", "network.linear", default=4, least=1)
    alpha = config.number("network.linear_alpha", "network.alpha", default=1)
    if draft.family in FLOWS and alpha != rank:
        alpha, reason = rank, "ai-toolkit takes the rank as this model's alpha, whatever is set. So does the job."
        draft.note(Kind.CONVERTED, config.cite("network.linear_alpha", "network.alpha"), reason)
    targets = [UNET_TRANSFORMERS if draft.family in UNETS else "all-linear"]
    if isinstance(parts := config.peek("network.network_kwargs.only_if_contains"), list) and parts:
        parts = config.take("network.network_kwargs.only_if_contains")
        targets = [f".*{re.escape(str(one).removeprefix('transformer.'))}.*" for one in parts]
    draft.lora(
        config, rank, alpha, "network.alpha" if config.peek("network.alpha") else "network.linear_alpha", targets
    )
    if draft.family in UNETS and (own := config.whole("network.conv") or is_whole * rank):
        draft.convolutions(own, config.number("network.conv_alpha", default=own))
    if kind == "lokr":
        factor = config.whole("network.lokr_factor", default=-1, least=-1)
        adapters.lokr(draft, config.cite("network.lokr_full_rank"), factor, is_whole)
    config.ignore(r"network\.conv(_alpha)?")
    adapters.dropout(draft, config.number("network.dropout"))
    draft["model.lora.init"] = draft.path(config, "network.pretrained_lora_path")


def _wan(draft: Draft, config: Config, arch: str) -> None:
    draft.needs_first_frame = arch.endswith("_i2v")
    if copied := re.fullmatch(r"ai-toolkit/(Wan2\.2-[TI]2V-A14B-Diffusers)-bf16", draft["model.path"] or ""):
        draft["model.path"] = f"Wan-AI/{copied[1]}"
        reason = "The job has the original of this copy, whose VAE and text encoder ai-toolkit takes from elsewhere."
        draft.note(Kind.CONVERTED, config.cite("model.name_or_path"), reason)
    if not arch.startswith("wan22_14b"):
        return
    keys = {name: f"model.model_kwargs.train_{name}" for name in ("high_noise", "low_noise")}
    if not (trained := [name for name, key in keys.items() if config.flag(key, default=True)]):
        raise draft.cannot_train(config.cite(*keys.values()), "neither expert")
    if trained[1:]:
        reason = "Each expert gets its share of the noise levels' odds, where ai-toolkit gives each half of the steps."
        draft.note(Kind.MINOR, config.cite("train.switch_boundary_every"), reason)
    else:
        draft["model.expert"] = trained[0]
        config.ignore(r"train\.switch_boundary_every")


def _has_videos(dataset: Config) -> bool:
    return dataset.flag("auto_frame_count") or dataset.whole("num_frames", default=1, least=1) > 1


def _clips(draft: Draft, dataset: Config) -> dict[str, Any]:
    if dataset.flag("auto_frame_count"):
        reason = f"A clip has up to {_ANY_LENGTH[-1]} frames, so a longer video is cut into several. See data.frames."
        draft.note(Kind.MINOR, dataset.cite("auto_frame_count"), reason)
        dataset.ignore("num_frames")
        return {"frames": _ANY_LENGTH, "fps": dataset.number("fps", default=24)}
    frames = clips.frames_of(draft, dataset.cite("num_frames"), dataset.whole("num_frames"))
    if dataset.flag("shrink_video_to_frames", default=True):
        reason = (
            "ai-toolkit spreads the frames over the whole video, which changes its speed. Here a clip is a part of "
            "the video at data.fps, and a shorter video is skipped. For those, add smaller numbers to data.frames."
        )
        draft.note(Kind.MAJOR, dataset.cite("shrink_video_to_frames"), reason)
        return {"frames": frames}
    reason = "A video that is too short is skipped, and not stretched. For those, add smaller numbers to data.frames."
    draft.note(Kind.MINOR, dataset.cite("shrink_video_to_frames"), reason)
    return {"frames": frames, "fps": dataset.number("fps", default=24)}


def _data(draft: Draft, config: Config, dataset: Config) -> Iterator[Imported]:
    """One for each resolution, as ai-toolkit has them."""
    controls = [key for key in _CONTROLS if dataset.is_on(key)]
    if controls and not draft.takes_references:
        raise draft.cannot_train(dataset.cite(*controls), "on pairs of images with a model that takes no references")
    if not (path := draft.path(dataset, "folder_path", "dataset_path", is_replaced=draft.given_path is not None)):
        raise JobError(f"{dataset.label}folder_path is missing in {dataset.file}. Add it.")
    is_reg, flips = dataset.flag("is_reg"), dataset.flag("flip_x")
    trigger, weight = config.text("trigger_word"), config.number("train.reg_weight", default=1)
    own = {
        "path": path,
        "repeats": dataset.whole("num_repeats", default=1, least=1) * (2 if flips else 1),
        "regularization": is_reg,
        "weight": dataset.number("loss_multiplier", default=1) * (weight if is_reg else 1),
        "default_caption": dataset.text("default_caption"),
        "trigger_word": None if is_reg else dataset.text("trigger_word", default=trigger),
        "shuffle_tags": dataset.flag("shuffle_tokens"),
        "caption_dropout": dataset.number("caption_dropout_rate"),
        "flip": flips,
        "references": _pictures(draft, dataset, _CONTROLS),
        "crop": "random" if dataset.flag("random_crop") else "center",
        "max_aspect": 1 if dataset.flag("square_crop") or not dataset.flag("buckets", default=True) else None,
    }
    if flips:
        reason = "It added a mirrored copy of each image. The repeats are doubled, and half of the draws are mirrored."
        draft.note(Kind.CONVERTED, dataset.cite("flip_x"), reason)
    own |= _mask(draft, dataset)
    dataset.ignore("keep_tokens|mask_min_value|invert_mask|shrink_video_to_frames|fps|do_i2v")
    origin = dataset.cite("folder_path", "dataset_path")
    found = Imported(origin, own, replaced_by=draft.given_path)
    if draft.family in WANS and _has_videos(dataset):
        own |= _clips(draft, dataset)
    elif draft.family in WANS:
        found.without_videos(draft, dataset.cite("num_frames"))
    if (chance := dataset.number(key := "token_dropout_rate")) and not (
        dataset.is_on("cache_text_embeddings") or config.is_on("train.cache_text_embeddings")
    ):  # ai-toolkit drops no tag of a cached caption
        found.with_tag_dropout(draft, dataset.cite(key), chance)
        own["keep_tags"] = dataset.whole("keep_tokens")
    found.with_caption_ending(draft, dataset.cite("caption_ext"), dataset.text("caption_ext") or "txt")
    for side in dataset.numbers("resolution", default=[512]):
        yield Imported(origin, own, [data_sets.side_of(draft, dataset.cite("resolution"), side)])


def _pictures(draft: Draft, config: Config, keys: Sequence[str]) -> list[str]:
    """The first key has one path or a list of them. The others, which overrule it, have one each."""
    if numbered := [draft.path(config, key) for key in keys[1:] if config.is_on(key)]:
        config.ignore(keys[0])
        return numbered
    if not isinstance(listed := config.peek(keys[0]), list):
        return [draft.path(config, keys[0])] if listed else []
    config.take(keys[0])
    return [draft.path(config.child({keys[0]: one}, config.label), keys[0]) for one in listed if one]


def _mask(draft: Draft, dataset: Config) -> dict[str, Any]:
    if not (mask := "alpha" if dataset.flag("alpha_mask") else draft.path(dataset, "mask_path")):
        return {}
    reason = "ai-toolkit divides a masked loss by the mask's mean. Here a picture with a small mask weighs less."
    draft.note(Kind.MINOR, dataset.cite("alpha_mask" if mask == "alpha" else "mask_path"), reason)
    if floor := dataset.number("mask_min_value"):
        reason = "data.mask_floor raises only what is darker than it, where ai-toolkit raises every grey."
        draft.note(Kind.MINOR, dataset.cite("mask_min_value"), reason)
    if dataset.flag("invert_mask"):
        draft.note(Kind.TO_DO, dataset.cite("invert_mask"), "Here it is what is white that trains. Invert the masks.")
    return {"mask": mask, "mask_floor": floor, "missing_masks": "white"}


def _optimizer(draft: Draft, config: Config, batches: int) -> None:
    names = [key for key in config.values if key.startswith("train.optimizer_params.")]
    given = {key.rpartition(".")[2]: config.values.pop(key) for key in names}
    name, rate = config.text("train.optimizer", default="adamw"), config.number("train.lr", default=1e-6)
    if idle := [key for key in ("train.unet_lr", "train.text_encoder_lr") if config.number(key, default=rate) != rate]:
        reason = "ai-toolkit trains all at train.lr, whatever is set. So does the job."
        draft.note(Kind.CONVERTED, config.cite(*idle), reason)
    draft.optimizer(config.cite("train.optimizer"), name, rate, config.child(given, "optimizer_params."), eps=1e-6)
    schedule = config.text("train.lr_scheduler", default="constant")
    if schedule == "constant_with_warmup":
        schedule, key = "constant", "train.lr_scheduler_params.num_warmup_steps"
        draft.steps_of("train.warmup_steps", config.cite(key), config.whole(key, default=1000), batches)
    # Its `linear` is torch's LinearLR, which rises.
    floor = config.number("train.lr_scheduler_params.eta_min") / rate if "cosine" in schedule and rate else 0
    draft.schedule(config.cite("train.lr_scheduler"), "rising" if schedule == "linear" else schedule, floor=floor)
    draft["train.max_grad_norm"] = config.number("train.max_grad_norm", default=None)
    if config.flag("train.ema_config.use_ema"):
        draft["train.ema_decay"] = config.number("train.ema_config.ema_decay", default=0.999)
    config.ignore(r"train\.ema_config\.ema_decay")
    draft["train.seed"] = config.whole("training_seed", default=None)
    draft.precision(config, "train.dtype")


def _loss(draft: Draft, config: Config) -> None:
    draft["train.noise_offset"] = config.number("train.noise_offset") or None
    if config.text("train.loss_type", default="mse") != "mse":
        reason = "The job's loss is the mean squared error. train.loss also takes huber, or a function of your own."
        draft.note(Kind.MAJOR, config.cite("train.loss_type"), reason)
    config.ignore(r"train\.(noise_scheduler|timestep_type|min_snr_gamma)")
    if draft.family not in FLOWS:
        draft["train.min_snr_gamma"] = config.number("train.min_snr_gamma") or None
        return
    if draft.family in GUIDED:
        draft["model.guidance"] = config.number("train.cfg_scale", default=None)
    kind, linear = config.text("train.timestep_type", default="sigmoid"), ("linear_timesteps", "linear_timesteps2")
    if weighted := [f"train.{key}" for key in linear if config.flag(f"train.{key}")]:
        kind = "weighted"
    is_uniform = kind in ("linear", "weighted") or kind.endswith("shift")
    shift: float | str = {"wan": 3, "wan5b": 5}.get(draft.family, "auto")
    draft.timesteps("uniform" if is_uniform else "logit_normal", shift if kind.endswith("shift") else 1)
    if kind == "weighted":
        reason = "Noise levels are drawn uniformly as they were, but all weigh the same in the loss."
        draft.note(Kind.MINOR, config.cite(*weighted or ["train.timestep_type"]), reason)
    elif not (is_uniform or kind == "sigmoid"):
        draft.note(Kind.MAJOR, config.cite("train.timestep_type"), "The job's noise levels are logit-normal.")


def _timestep_range(draft: Draft, config: Config) -> None:
    """Its bounds are places among 1,000 levels of the distribution, counted from the noisiest."""
    keys = "train.min_denoising_steps", "train.max_denoising_steps"
    first, last = config.whole(keys[0]), min(999, config.whole(keys[1], default=999))
    if (first, last) == (0, 999):
        return
    bounds, follows_size = [(999 - last) / 1000, 1 - first / 1000], draft["train.timestep_shift"] == "auto"
    if draft["train.timesteps"] == "logit_normal":
        bounds = [1 / (1 + math.exp(-NormalDist().inv_cdf(one))) if 0 < one < 1 else one for one in bounds]
    low, high = (shifted(one, draft["train.timestep_shift"]) for one in bounds)
    draft.timestep_range(config.cite(*keys), low, high, not follows_size)


def _samples(draft: Draft, config: Config, batches: int) -> None:
    shared = prompts.settings_of(config, {key: f"sample.{one.split()[0]}" for key, one in _PROMPT_KEYS.items()})
    listed, found = config.take("sample.samples", "sample.prompts") or [], []
    if isinstance(listed, list):
        listed = [one if isinstance(one, dict) else {"prompt": one} for one in listed]
        listed = [one | prompts.from_line(str(one.get("prompt") or "")) for one in listed]
    walks, trigger = config.flag("sample.walk_seed"), config.text("trigger_word")
    for at, item in enumerate(config.listed(listed, "samples")):
        one = shared | ({"seed": shared.get("seed", 0) + at} if walks else {}) | prompts.settings_of(item, _PROMPT_KEYS)
        if draft.takes_references:
            one["references"] = _pictures(draft, item, ("ctrl_img", "ctrl_img_1", "ctrl_img_2", "ctrl_img_3"))
            one = {key: own for key, own in one.items() if own != []}
        if draft.family in WANS:
            source, keys = (item, _FRAMES) if item.peek(*_FRAMES) else (config, ("sample.num_frames",))
            one["frames"] = clips.frames_of(draft, source.cite(*keys), source.whole(*keys, default=1, least=1))
            if (draft.needs_first_frame or draft.family == "wan5b") and item.peek("ctrl_img"):
                one["references"] = [draft.path(item, "ctrl_img")]
        found.append(one | {"prompt": one.get("prompt", "").replace("[trigger]", trigger or "[trigger]")})
    every = config.whole("sample.sample_every", default=100 if found else 0)
    draft.steps_of("validation.every", config.cite("sample.sample_every"), every, batches)
    prompts.add(draft, found)
