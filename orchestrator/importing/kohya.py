"""kohya's sd-scripts: a `--config_file`, a `--dataset_config`, and the JSON of the kohya_ss GUI.

The script that was run is in none of them, so the family and the method follow from the keys.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator.importing import data_sets, kohya_network, prompts
from orchestrator.importing.config import Config, Setting, options, pairs, read, read_text, words
from orchestrator.importing.data_sets import Imported
from orchestrator.importing.draft import FLOWS, LIKE_FLUX, Draft
from orchestrator.importing.notes import Kind

TITLE = "kohya"
NEUTRAL = {
    "clip_skip": 1, "max_token_length": 75, "t5xxl_max_token_length": 512, "max_timestep": 1000,
    "caption_separator": ",", "bucket_reso_steps": 64, "network_multiplier": 1, "token_warmup_min": 1,
    "train_blocks": "all", "train_double_block_indices": "all", "train_single_block_indices": "all", "d_coef": 1,
}  # fmt: skip
_OWN_KEYS = re.compile(
    "network_(module|dim|alpha)|train_data_dir|dataset_config|optimizer_type|max_train_epochs|save_model_as|"
    "enable_bucket|LoRA_type|max_resolution"
)
_OF_OTHER_MODELS = {
    r"gemma2|lumina.*": "Lumina",
    r"byt5|hunyuan.*": "HunyuanImage",
    r"qwen3|anima(_.*)?": "Anima",
    r"token_string": "a textual inversion",
    r"cond_emb_dim": "a ControlNet-LLLite",
    r"dit": "a model of musubi-tuner, whose configs are not read",
}
_OF_FLOWS = (
    r"guidance_scale|timestep_sampling|sigmoid_scale|discrete_flow_shift|training_shift|model_prediction_type|ae|"
    r"weighting_scheme|logit_(mean|std)|mode_scale"
)
_OF_FLOWS_ENCODERS = r"(flux1_)?(clip_[lg]|t5xxl)\w*|apply_\w+_attn_mask|train_t5xxl|train_(\w+_)?block(s|_indices)"
_OF_DIFFUSION = r"min_snr_gamma|noise_offset.*|adaptive_noise_scale|multires_noise_.*|max_token_length"
_OF_NETWORKS = (
    r"network_(dim|alpha|dropout)|conv_(dim|alpha)|LyCORIS_preset|factor|unit|train_on_input|constrain|bypass_mode|"
    r"use_(cp|tucker|scalar)|rescaled|decompose_both|unet_lr"
)
_OF_THE_GUI = (
    r"batch_size|model_list|save_as_bool|\w+_checkbox|sdxl|extra_accelerate_launch_args|num_cpu_threads_per_process|epoch|"
    r"num_processes|t5xxl_dtype|(create|generate)_\w+|full_path|use_latent_files|train_dir|\w+_metadata_filename"
)
_PROMPT_KEYS = {
    "prompt": "prompt", "negative_prompt": "negative_prompt n", "width": "width w", "height": "height h",
    "seed": "seed d", "inference_steps": "sample_steps s", "guidance_scale": "scale l",
}  # fmt: skip


def _sections_joined(values: dict[str, Any]) -> dict[str, Any]:
    """sd-scripts takes no notice of the sections of a config file."""
    sections = (one if isinstance(one, dict) else {key: one} for key, one in values.items())
    return {key: one for section in sections for key, one in section.items()}


def _is_dataset_config(values: dict[str, Any]) -> bool:
    return isinstance(values.get("datasets"), list)


def recognises(values: dict[str, Any]) -> bool:
    if _is_dataset_config(values):
        return any(isinstance(one, dict) and "subsets" in one for one in values["datasets"])
    return "model_family" not in values and any(map(_OWN_KEYS.fullmatch, _sections_joined(values)))


def convert(values: dict[str, Any], file: Path, draft: Draft) -> Config:
    if _is_dataset_config(values):
        config = Config(values, file)
        draft.base(config, "pretrained_model_name_or_path")
        _data(draft, config.child({}, ""), config, None)
        reason = "This file has only the data. Import the --config_file that names it, or write the rest of the job."
        draft.note(Kind.TO_DO, [], f"{reason} kohya's network_alpha is 1 unless set, and here it is the rank.")
        return config
    values = _sections_joined(values)
    is_gui = bool(values.keys() & {"LoRA_type", "max_resolution", "epoch", "lr_warmup", "additional_parameters"})
    is_gui &= ".toml" not in map(str.lower, file.suffixes)  # the TOML that it writes for a run is a --config_file
    config = Config(values | options(values.get("additional_parameters")), file)
    config.take("additional_parameters")
    network = config.child(pairs(words(config.take("network_args"))), "network_args.")
    _model(draft, config, is_gui)
    stated = config.whole("num_processes") if config.is_on("multi_gpu") or not is_gui else None
    gpus = _data(draft, config, _dataset_config(draft, config), stated)
    if draft["model.method"] == "full" and not (is_gui or "model.method" in draft.given):
        reason = "Without a network_module, the whole denoiser trains. For a LoRA, import with model.method=lora."
        draft.note(Kind.CONVERTED, [], reason)
    _length(draft, config, gpus, is_gui)
    _optimizer(draft, config, gpus, is_gui)
    _loss(draft, config)
    if draft["model.method"] == "lora":
        kohya_network.convert(draft, config, network, is_gui)
    elif draft["model.method"] == "full" and draft.family == "sd" and config.peek("train_text_encoder") is None:
        if config.number("stop_text_encoder_training") >= 0:
            reason = "Only the denoiser trains, where train_db.py also trains the text encoder."
            draft.note(Kind.MAJOR, config.cite("stop_text_encoder_training", "learning_rate_te"), reason)
    elif not config.is_on("train_text_encoder"):
        config.ignore(r"learning_rate_te\d?")
    if config.is_on("fp8_base", "fp8_base_unet"):
        draft.quantize(config.cite("fp8_base", "fp8_base_unet"), "fp8")
    _intervals(draft, config)
    _samples(draft, config, is_gui)
    draft.trackers(config, "use_wandb" if config.is_on("use_wandb") else "log_with", "log_tracker_name")
    config.ignore(f"{_OF_NETWORKS}|{_OF_THE_GUI}|(sdxl_)?no_half_vae|huber_\\w+|lr_scheduler_(power|min_lr_ratio)")
    return config


def _stated_family(config: Config, module: str, kind: str, is_gui: bool) -> str | None:
    if "sd3" in module or config.is_on("sd3_checkbox" if is_gui else "clip_g"):
        return "sd3"
    if "flux" in f"{module}{kind}".lower() or config.is_on("flux1_checkbox" if is_gui else "ae"):
        return "chroma" if config.text("model_type") == "chroma" else "flux"
    return "sdxl" if config.is_on("sdxl", "sdxl_checkbox", "learning_rate_te2" * (not is_gui)) else None


def _model(draft: Draft, config: Config, is_gui: bool) -> None:
    module, kind = config.text("network_module"), config.text("LoRA_type")
    for pattern, what in _OF_OTHER_MODELS.items():
        keys = [key for key in config.values if re.fullmatch(pattern, key) and config.is_on(key)]
        if keys := [key for key in keys if not is_gui or key.endswith("checkbox") or key == "token_string"]:
            raise draft.cannot_train(config.cite(*keys), what)
    if other := re.search("(?i)lumina|hunyuan|anima", f"{module} {kind} {config.text('model_type')}"):
        raise draft.cannot_train(config.cite("network_module", "LoRA_type", "model_type"), other[0].title())
    path = str(config.peek("pretrained_model_name_or_path")).lower()
    stated = _stated_family(config, module, kind, is_gui)
    name = re.split(r"[/\\]", path.rstrip("/\\"))[-1]
    draft.family = stated or ("sd3" if "sd3" in name and not is_gui else "sdxl" if "xl" in name else "sd")
    config.ignore(_OF_DIFFUSION if draft.family in FLOWS else f"{_OF_FLOWS}|{_OF_FLOWS_ENCODERS}")
    if stated:
        config.ignore("clip_skip")
    elif (skip := config.whole("clip_skip")) > 1:  # a guess from the name may be wrong
        draft["model.clip_skip"] = skip
        if draft.family != "sd":
            reason = "If the model is not Stable Diffusion 1 or 2, this has no effect, as in kohya. Remove it then."
            draft.note(Kind.CONVERTED, config.cite("clip_skip"), reason)
    if draft.family not in FLOWS and (tokens := config.whole("max_token_length")) > 77:
        draft["model.caption_tokens"] = tokens

    is_lora = module or kind or config.is_on("network_dim")
    has_control = config.is_on("conditioning_data_dir", "controlnet_model_name_or_path", "control_net_lr")
    method = draft.method(
        "lora" if is_lora else "controlnet" if has_control and not config.is_on("masked_loss") else "full"
    )
    if method == "controlnet" and draft.family in FLOWS:
        raise draft.cannot_train(config.cite("conditioning_data_dir"), "a ControlNet for this family")
    draft.base(config, "pretrained_model_name_or_path")
    draft["model.vae"] = draft.path(config, "ae" if draft.family in LIKE_FLUX else "vae", may_be_on_hub=True)
    if method == "controlnet":
        draft["model.controlnet_init"] = draft.path(config, "controlnet_model_name_or_path", may_be_on_hub=True)
    if config.flag("v_parameterization") and draft.family not in FLOWS:
        draft["model.prediction"] = "v_prediction"
    if config.flag("zero_terminal_snr"):
        draft.zero_terminal_snr(config.cite("zero_terminal_snr"))
    if config.flag("v2") and path.endswith(".safetensors"):
        reason = "For a single file of Stable Diffusion 2, set model.config to the diffusers model that it came from."
        draft.note(Kind.TO_DO, config.cite("v2"), reason)


def _dataset_config(draft: Draft, config: Config) -> Config | None:
    if not (written := config.text("dataset_config")):
        return None
    config.ignore("train_data_dir|reg_data_dir|in_json")
    if file := config.referenced(written):
        return config.child(read(file), "", file)
    reason = "This file was not found. It has the data and the batch size: put it beside the config, and import again."
    draft.note(Kind.TO_DO, config.cite("dataset_config"), reason)
    return config.child({}, "")


def _data(draft: Draft, config: Config, described: Config | None, gpus: int | None) -> int:
    """Also the batch, which a data set may set. Returns the number of GPUs."""
    found, batches = list[Imported](), list[tuple[int, list[Setting]]]()
    if described is None:
        found += _folders(draft, config)
    else:
        names = [key for key in described.values if key.startswith("general.")]
        general = described.child({key[8:]: described.values.pop(key) for key in names}, "general.")
        for dataset in described.items("datasets"):
            if owner := next((one for one in (dataset, general) if one.peek("batch_size")), None):
                batches.append((owner.whole("batch_size", least=1), owner.cite("batch_size")))
                general.ignore("batch_size")
                config.ignore("train_batch_size")
            for subset in dataset.items("subsets"):
                if not (path := draft.path(subset, "image_dir", is_replaced=draft.given_path is not None)):
                    draft.note(Kind.TO_DO, subset.cite("metadata_file"), "Add its images' folder to data.path.")
                    continue
                found.append(one := _subset(draft, [subset, dataset, general, config], path, subset.cite("image_dir")))
                if not subset.peek("metadata_file"):
                    one.without_subfolders(draft)
    each, cited = batches[0] if batches else (config.whole("train_batch_size", default=1, least=1), [])
    if any(other != each for other, _ in batches):
        settings = [setting for _, own in batches for setting in own]
        draft.note(Kind.MAJOR, settings, "All data sets share one batch size, which is the first's.")
    accumulation = config.whole("gradient_accumulation_steps", default=1, least=1)
    if not found and config.values:  # what the config says of its data still holds
        found = [_subset(draft, [config], data_sets.missing(draft), [])]
        found[0].options["kohya_folders"] = True
    cited = (cited or config.cite("train_batch_size")) + config.cite("gradient_accumulation_steps") * (accumulation > 1)
    gpus = draft.batch(cited, each, accumulation, gpus)
    data_sets.combine(draft, found)
    return gpus


def _folders(draft: Draft, config: Config) -> Iterator[Imported]:
    """kohya reads only the folders in them that are named like `10_name`, unless a metadata file lists the images."""
    for keys in (("train_data_dir", "image_folder"), ("reg_data_dir",)):
        if not (path := draft.path(config, *keys, is_replaced=draft.given_path is not None)):
            continue
        role, origin = dict[str, object](is_reg=keys == ("reg_data_dir",)), config.cite(*keys)
        is_flat = config.is_on("in_json", "image_folder", "conditioning_data_dir")
        folders = [] if is_flat else sorted(filter(Path.is_dir, Path(path).glob("*_*")))
        named = [(one, match) for one in folders if (match := re.fullmatch(r"0*([1-9]\d*)_(.*)", one.name))]
        if named and draft.given_path is not None:  # then the names of its folders count
            if not (
                draft.given_path and all(Path(draft.given_path, one.name).expanduser().is_dir() for one, _ in named)
            ):
                reason = "The command's data.path lacks these folders, whose names gave the repeats and class tokens."
                draft.note(Kind.MAJOR, origin, reason)
            config.ignore("dataset_repeats")
            role, named = role | {"num_repeats": 1}, []
        for folder, match in named:
            given = Config(role | {"num_repeats": match[1], "class_tokens": match[2]}, config.file)
            config.ignore("dataset_repeats")
            yield (one := _subset(draft, [given, config], str(folder), origin))
            one.without_subfolders(draft)
        if not named:
            one = _subset(draft, [Config(role, config.file), config], path, origin)
            one.options["kohya_folders"] = not is_flat
            yield one


def _subset(draft: Draft, levels: Sequence[Config], path: str, origin: list[Setting]) -> Imported:
    def at(*keys: str) -> Config:
        """The first level that sets it."""
        setting = [level for level in levels if level.peek(*keys) is not None]
        for overruled in setting[1:]:
            overruled.ignore("|".join(keys))
        return (setting or levels[-1:])[0]

    def flag(key: str) -> bool:
        return at(key).flag(key)

    def number(key: str, default: float = 0) -> float:
        return at(key).number(key, default=default)

    repeats, sizes = ("num_repeats", "dataset_repeats"), ("resolution", "max_resolution")
    prefix, is_reg, weight = at("caption_prefix").text("caption_prefix"), flag("is_reg"), number("prior_loss_weight", 1)
    own = {
        "path": path,
        "repeats": at(*repeats).whole(*repeats, default=1, least=1),
        "regularization": is_reg,
        "weight": weight if is_reg else 1,
        "default_caption": at("class_tokens").text("class_tokens"),
        "caption_prefix": prefix,
        "shuffle_tags": flag("shuffle_caption"),
        "keep_tags": max(0, int(number("keep_tokens")) - prefix.count(",")),  # kohya counts the prefix's tags
        "caption_lines": flag("enable_wildcard"),
        "caption_dropout": number("caption_dropout_rate"),
        "flip": flag("flip_aug"),
        "upscale": not (flag("bucket_no_upscale") and flag("enable_bucket")),
        "crop": "random" if flag("random_crop") else "center",
    }
    # Where a network trains, or under masked_loss, these images are masks.
    is_paired = at("conditioning_data_dir").is_on("conditioning_data_dir") and not levels[-1].is_on("masked_loss")
    if is_paired and draft["model.method"] in (None, "full"):
        draft.method("controlnet")
    if draft["model.method"] == "controlnet":
        own["control"] = draft.path(at("conditioning_data_dir"), "conditioning_data_dir")
    elif levels[-1].flag("masked_loss") and at("conditioning_data_dir").is_on("conditioning_data_dir"):
        own["mask"] = draft.path(at("conditioning_data_dir"), "conditioning_data_dir")
        at("alpha_mask").ignore("alpha_mask")
    elif flag("alpha_mask"):
        own |= {"mask": "alpha", "missing_masks": "white"}
    elif levels[-1].flag("masked_loss"):
        reason = "A data set without conditioning_data_dir or alpha_mask has no masks. data.mask would name them."
        draft.note(Kind.SAME_WEIGHTS, levels[-1].cite("masked_loss"), reason)
    if own["caption_lines"]:
        reason = "Each draw picks a line of the caption file, but {a|b} in it stays as it is written."
        draft.note(Kind.MINOR, at("enable_wildcard").cite("enable_wildcard"), reason)
    found = Imported(origin, own, replaced_by=draft.given_path)
    if chance := number(key := "caption_tag_dropout_rate"):
        found.with_tag_dropout(draft, at(key).cite(key), chance)
    least, most = number("min_bucket_reso", 256), number("max_bucket_reso", 1024)
    if size := at(*sizes).numbers(*sizes):
        found.resolutions = [side := data_sets.side_of(draft, at(*sizes).cite(*sizes), *size[:2])]
        widest = min(most, side * side / least) / least if least > 0 else 4
        is_bounded = 1 <= widest < 4 and not at("bucket_no_upscale").is_on("bucket_no_upscale")
        own["max_aspect"] = round(widest, 2) if is_bounded else None
    if not (flag("enable_bucket") or at("create_buckets").flag("create_buckets")):
        own["max_aspect"] = round(max(size) / min(size), 2) if size and min(size) > 0 else 1

    endings, tables = ("caption_extension", "caption_extention"), ("metadata_file", "in_json")
    ending = at(*endings).text(*endings, default=".caption")
    if table := at(*tables).text(*tables):
        if not (found.folder and any(found.folder in one.parents for one in at(*tables).places(table))):
            draft.note(Kind.TO_DO, at(*tables).cite(*tables), "Copy this file into the images' folder, to be read.")
    else:
        found.with_caption_ending(draft, at(*endings).cite(*endings), ending)
        if not own["caption_lines"]:
            found.with_first_lines(draft, origin, ending)
    return found


def _length(draft: Draft, config: Config, gpus: int, is_gui: bool) -> None:
    if epochs := config.whole("max_train_epochs"):
        draft["train.epochs"] = epochs
        config.ignore("max_train_steps")
    elif steps := config.whole("max_train_steps"):
        draft["train.steps"] = steps
    elif is_gui and not config.is_on("dataset_config"):
        draft["train.epochs"] = config.whole("epoch", default=1, least=1) * gpus  # it counts steps as if for one GPU
    elif not draft.is_given("train.steps"):
        draft["train.steps"] = 1600
        draft.note(Kind.CONVERTED, config.cite("max_train_steps"), "kohya then trains for 1,600 steps.")


def _optimizer(draft: Draft, config: Config, gpus: int, is_gui: bool) -> None:
    keys = ("optimizer_type", "optimizer")
    usual = "AdamW8bit" if config.flag("use_8bit_adam") else "Lion" if config.flag("use_lion_optimizer") else "AdamW"
    name, given = config.text(*keys, default=usual), pairs(words(config.take("optimizer_args")))
    defaults = {"relative_step": True, "scale_parameter": True} if name.lower() == "adafactor" else {}
    arguments = config.child(defaults | given, "optimizer_args.")
    rate = config.number("learning_rate", default=2e-6)
    rate = (draft["model.method"] == "lora" and config.number("unet_lr")) or rate
    draft.optimizer(config.cite(*keys) if config.peek(*keys) else [], name, rate, arguments)
    draft["train.max_grad_norm"] = config.number("max_grad_norm", default=None)
    draft["train.seed"] = config.whole("seed") or None
    draft.precision(config, "mixed_precision")

    schedule = config.text("lr_scheduler", default="constant").lower()
    same = {"constant_with_warmup": "constant"}
    is_blank = is_gui and config.values.get("lr_scheduler_num_cycles") == ""  # the GUI then restarts at each epoch
    cycles = max(1, config.number("epoch" if is_blank else "lr_scheduler_num_cycles", default=1))
    floor = config.number("lr_scheduler_min_lr_ratio") if schedule == "cosine_with_min_lr" else 0
    same |= {"cosine_with_min_lr": "cosine_with_restarts"} if cycles == 1 else {}
    same |= {"polynomial": "linear"} if config.number("lr_scheduler_power", default=1) == 1 else {}
    draft.schedule(config.cite("lr_scheduler"), same.get(schedule, schedule), cycles=cycles, floor=floor)
    config.ignore("lr_warmup(_steps)?")
    if schedule == "constant":  # which takes no warm-up
        return
    if (warmup := config.number("lr_warmup_steps")) >= 1:  # each GPU advances the schedule
        draft.steps_of("train.warmup_steps", config.cite("lr_warmup_steps"), int(warmup), gpus)
    elif share := warmup or config.number("lr_warmup") / 100:
        draft.warmup_share(config.cite("lr_warmup_steps" if warmup else "lr_warmup"), share)


def _loss(draft: Draft, config: Config) -> None:
    if (loss := config.text("loss_type", default="l2")) != "l2":
        draft["train.loss"] = "huber"
        draft["train.huber_delta"] = config.number("huber_c", default=0.1) * config.number("huber_scale", default=1)
        reason = "The job has the plain Huber loss, which turns linear at the same error at every noise level."
        draft.note(Kind.MINOR if loss == "huber" else Kind.MAJOR, config.cite("loss_type", "huber_schedule"), reason)
    if draft.family in FLOWS:
        _flow(draft, config)
    _timestep_range(draft, config)
    if draft.family in FLOWS:
        return
    draft["train.min_snr_gamma"] = config.number("min_snr_gamma") or None
    kind = config.text("noise_offset_type")  # the GUI passes on the settings of one kind
    config.ignore("multires_noise_" + (".*" if kind == "Original" else "discount"))
    if kind == "Multires":
        config.ignore("noise_offset.*|adaptive_noise_scale")
    else:
        draft["train.noise_offset"] = config.number("noise_offset") or None


def _timestep_range(draft: Draft, config: Config) -> None:
    low, high = config.number("min_timestep") / 1000, (config.number("max_timestep") or 1000) / 1000
    if draft.family not in LIKE_FLUX and (low, high) != (0, 1):  # FLUX.1's scripts take no notice of them
        is_even = draft.family not in FLOWS or (draft["train.timesteps"], draft["train.timestep_shift"]) == (
            "uniform",
            1,
        )
        draft.timestep_range(config.cite("min_timestep", "max_timestep"), low, high, is_even)


def _flow(draft: Draft, config: Config) -> None:
    is_flux = draft.family in LIKE_FLUX
    sampling = config.text("timestep_sampling", default="sigma") if is_flux else "sigma"
    shift_key = "discrete_flow_shift" if is_flux else "training_shift"
    shift = config.number(shift_key, default=3 if is_flux else 1) if sampling in ("sigma", "shift") else 1
    scheme = str(config.peek("weighting_scheme") or "uniform")
    if sampling in ("sigmoid", "shift", "flux_shift"):
        deviation = config.number("sigmoid_scale", default=1)
        draft.timesteps("logit_normal", "auto" if sampling == "flux_shift" else shift, deviation=deviation)
    elif sampling == "sigma" and scheme == "logit_normal":
        mean = config.number("logit_mean") * (-1 if is_flux else 1)  # for FLUX it indexes the levels from the top
        draft.timesteps(config.text("weighting_scheme"), shift, mean, config.number("logit_std", default=1))
    else:
        draft.timesteps("uniform", shift)
    if scheme not in ("uniform", "none", "logit_normal"):
        draft.note(Kind.MINOR, config.cite("weighting_scheme"), "All noise levels weigh the same.")
    if draft.family == "flux":
        draft["model.guidance"] = config.number("guidance_scale", default=3.5)
    elif draft.family == "chroma":
        config.ignore("apply_t5_attn_mask")  # which kohya demands, and the pipeline does
    if is_flux and config.text("model_prediction_type", default="sigma_scaled") != "raw":
        reason = "The loss is on the velocity that the model predicts, which kohya calls raw."
        draft.note(Kind.MAJOR, config.cite("model_prediction_type"), reason)
    config.ignore(_OF_FLOWS)


def _intervals(draft: Draft, config: Config) -> None:
    for key, name in (("train.snapshot_every", "save"), ("validation.every", "sample")):
        steps, epochs = f"{name}_every_n_steps", f"{name}_every_n_epochs"
        if name == "sample" and not config.is_on("sample_prompts"):
            config.ignore("sample_.*")
        elif config.is_on(epochs) and (name == "sample" or not config.is_on(steps)):  # for samples it overrules
            draft.every_epochs(key, config.cite(epochs), config.number(epochs))
            config.ignore(steps)
        else:
            draft[key] = config.whole(steps) or None
            if config.is_on(epochs):
                draft.note(Kind.SAME_WEIGHTS, config.cite(epochs), "Snapshots have one interval, which is in steps.")
    config.ignore("sample_at_first")


def _samples(draft: Draft, config: Config, is_gui: bool) -> None:
    written = config.text("sample_prompts")
    listed: Any = written.splitlines()
    if written and not is_gui:
        if not (file := config.referenced(written)):
            reason = "This file was not found. Put its prompts in validation.prompts."
            draft.note(Kind.SAME_WEIGHTS, config.cite("sample_prompts"), reason)
        listed = read(file) if file and file.suffix != ".txt" else read_text(file).splitlines() if file else []
    if isinstance(listed, dict):  # TOML
        shared = Config(listed.get("prompt"), config.file, "sample_prompts.").values
        listed = [shared | one.values for one in Config({}, config.file).listed(shared.pop("subset", []), "subset")]
    if isinstance(listed, list):
        kept = (one for one in listed if not isinstance(one, str) or (one.strip() and one[0] != "#"))
        listed = [prompts.from_line(one) if isinstance(one, str) else one for one in kept]
    names = _PROMPT_KEYS | ({"guidance_scale": "guidance_scale g"} if draft.family == "flux" else {})
    prompts.add(draft, [prompts.settings_of(one, names) for one in config.listed(listed, "samples")])
