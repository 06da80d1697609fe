"""OneTrainer's JSON: a preset or a saved config, with its concepts and samples in it or in files of their own."""

import math
import re
from pathlib import Path
from typing import Any

from orchestrator.errors import JobError
from orchestrator.importing import adapters, data_sets, prompts
from orchestrator.importing.config import Config, read, read_text
from orchestrator.importing.data_sets import Imported
from orchestrator.importing.draft import FLOWS, GUIDED, UNET_TRANSFORMERS, UNETS, Draft, shifted
from orchestrator.importing.notes import Kind

TITLE = "OneTrainer"
NEUTRAL = {
    "max_noising_strength": 1, "mse_strength": 1, "vb_loss_strength": 1, "tag_delimiter": ",", "d_coef": 1,
    "text_encoder_sequence_length": 512, "text_encoder_2_sequence_length": 77, "lora_weight_dtype": "FLOAT_32",
    "d0": 1e-6, "growth_rate": "inf", "clip_threshold": 1, "decay_rate": -0.8, "frames": 1, "length": 10,
}  # fmt: skip
_FAMILIES = {
    r"STABLE_DIFFUSION_(15|2[01](_BASE)?)": "sd",
    r"STABLE_DIFFUSION_XL_10_BASE": "sdxl",
    r"STABLE_DIFFUSION_35?": "sd3",
    r"PIXART_(ALPHA|SIGMA)": "pixart",
    "FLUX_DEV_1": "flux", "FLUX_2": "klein", "SANA": "sana", "QWEN": "qwen", "Z_IMAGE": "zimage", "KREA_2": "krea2",
    "CHROMA_1": "chroma", "ERNIE": "ernie",
}  # fmt: skip
_TEXT_ENCODERS = {"sdxl": 2, "sd3": 3, "flux": 2}
_CLIPS = {"sd": 1, "sdxl": 2, "sd3": 2, "flux": 1}
_WHOLE = "secrets|cloud|optimizer_defaults|concept_stats|quantization|embedding|effnet_encoder|decoder.*|uncond.*"
# A saved config has every key of every model, method and optimiser.
_IDLE = (
    r"(unet|prior|transformer|vae|text_encoder(_\d)?)\.(?!model_name).*|effnet_encoder|decoder.*|uncond.*|embedding.*|"
    r"optimizer_defaults|quantization|(oft|lokr)_.*|lora_(decompose_.*|rank|alpha)|layer_filter.*|lora_layer.*|frames|"
    r"unmasked_.*|normalize_masked.*|masked_prior_.*|bundle_additional.*|ema_.*|(rolling_)?backup.*|\w+_unit|validate_after|peft_type|"
    r"(fallback_train_|weight_)dtype|gradient_reduce_precision|huber_delta|loss_weight_strength|learning_rate_cycles|"
    r"noising_(weight|bias)|sample_\w+_format|samples_to_.*|sample_definition.*|concept_file_name|offline_mode|"
    r"include_train_config|prevent_overwrites|preserve_embedding_norm|dropout_probability|sample_after"
)
_IDLE_IN_A_CONCEPT = (
    r"seed|concept_stats|(image|text)_variations|image\.(\w+_max_\w+|resolution_override)|"
    r"text\.(prompt_path|keep_tags_count|(tag_dropout|caps_randomize)_(?!enable).*)"
)
_IDLE_IN_THE_OPTIMIZER = (
    r"stochastic_rounding|weight_decay_by_lr|split_groups.*|factored.*|use_(stableadamw|schedulefree)|d_limiter|"
    r"rms_rescaling|optim_bits|min_8bit_size|percentile_clipping|block_wise|is_paged|slice_p|eps2?|muon_.*"
)
_PROMPT_KEYS = {
    **{key: key for key in ("prompt", "negative_prompt", "width", "height", "seed")},
    "inference_steps": "diffusion_steps", "guidance_scale": "cfg_scale",
}  # fmt: skip


def recognises(values: dict[str, Any]) -> bool:
    return bool(values.keys() & {"training_method", "base_model_name", "concept_file_name", "concepts"})


def convert(values: dict[str, Any], file: Path, draft: Draft) -> Config:
    config = Config(values, file, whole=_WHOLE)
    denoiser = _model(draft, config)
    each = config.whole("batch_size", default=1, least=1)
    accumulation = config.whole("gradient_accumulation_steps", default=1, least=1)
    stated = len(config.numbers("device_indexes")) if config.flag("multi_gpu") else int("multi_gpu" in values)
    cited = config.cite("batch_size") + config.cite("gradient_accumulation_steps") * (accumulation > 1)
    gpus = draft.batch(cited, each, accumulation, stated)
    if config.flag("multi_gpu") and not (stated or draft.gpus):
        draft.note(Kind.TO_DO, config.cite("multi_gpu"), "The batch size depends on the GPUs. Import with --gpus.")
    _data(draft, config)
    draft["train.epochs"] = config.whole("epochs", default=100, least=1)
    scale = _rate_scale(draft, config, each, accumulation, gpus)
    _optimizer(draft, config, denoiser, scale, accumulation)
    _loss(draft, config)
    _timestep_range(draft, config)
    _text_encoders(draft, config, scale)
    _interval(draft, config, "train.snapshot_every", "save_every" if "save_every" in values else "save_after")
    _interval(draft, config, "train.checkpoint_every", "backup_after")
    if config.flag("rolling_backup"):
        draft["train.keep_checkpoints"] = config.whole("rolling_backup_count", default=3)
    samples = _listed(draft, config, "samples", "sample_definition_file_name", Kind.SAME_WEIGHTS)
    if found := [prompts.settings_of(one, _PROMPT_KEYS) for one in samples]:
        _interval(draft, config, "validation.every", "sample_after")
    prompts.add(draft, found)
    config.ignore(_IDLE)
    if not (isinstance(cloud := config.peek("cloud"), dict) and cloud.get("enabled")):
        config.ignore("cloud")
    return config


def _model(draft: Draft, config: Config) -> str:
    """Returns the section that describes the denoiser."""
    name, path = config.text("model_type", default="STABLE_DIFFUSION_15"), str(config.peek("base_model_name")).lower()
    family = next((ours for theirs, ours in _FAMILIES.items() if re.fullmatch(theirs, name)), None)
    family = "flux2" if family == "klein" and "dev" in path and "klein" not in path else family
    if family is None or "inpainting" in path:
        raise draft.cannot_train(config.cite("model_type", "base_model_name"), "another kind of model")
    if (kind := config.text("training_method", default="FINE_TUNE").upper()) not in ("LORA", "FINE_TUNE"):
        raise draft.cannot_train(config.cite("training_method"), "neither a LoRA nor the whole denoiser")
    is_old = not any(key.startswith("transformer.") for key in config.values)
    draft.family, denoiser = family, "unet" if family in UNETS else "prior" if is_old else "transformer"
    if not config.flag(f"{denoiser}.train", default=True):
        raise draft.cannot_train(config.cite(f"{denoiser}.train"), "the text encoder alone")
    method = draft.method("lora" if kind == "LORA" else "full")
    draft.base(config, "base_model_name")
    draft["model.vae"] = draft.path(config, "vae.model_name", may_be_on_hub=True)
    if family not in FLOWS:
        forced = "v_prediction" if config.flag("force_v_prediction") else None
        draft["model.prediction"] = forced or ("epsilon" if config.flag("force_epsilon_prediction") else None)
        if config.flag(key := "rescale_noise_scheduler_to_zero_terminal_snr"):
            draft["model.prediction"] = "v_prediction"  # as OneTrainer then does
            draft.zero_terminal_snr(config.cite(key))
    if family == "sd" and (skipped := config.whole("text_encoder_layer_skip")):
        draft["model.clip_skip"] = skipped + 1
        draft.note(
            Kind.CONVERTED, config.cite("text_encoder_layer_skip"), "model.clip_skip counts the last layer as 1."
        )
    if not re.fullmatch(r"(|none|\w?float_(16|32))", held := config.text(f"{denoiser}.weight_dtype").lower()):
        draft.quantize(config.cite(f"{denoiser}.weight_dtype"), held)
    if family in GUIDED:
        draft["model.guidance"] = config.number(f"{denoiser}.guidance_scale", default=None)
    if config.is_on(f"{denoiser}.attention_mask"):
        draft.note(Kind.MINOR, config.cite(f"{denoiser}.attention_mask"), "Captions are masked as in the pipeline.")
    _stops_early(draft, config, denoiser, 0)
    if method == "lora":
        _lora(draft, config)
    return denoiser


def _lora(draft: Draft, config: Config) -> None:
    name = config.text("peft_type", default="LORA")
    key = {"LORA": "lora_decompose", "LOKR": "lokr_weight_decompose"}.get(name, "")
    kind = adapters.choose(draft, config.cite("peft_type"), name, config.cite(key) if config.flag(key) else None)
    config.ignore("lora_decompose")
    if kind == "dora" and not config.flag("lora_decompose_output_axis"):
        adapters.on_inputs(draft, config.cite("lora_decompose_output_axis"))
    parts = [one.strip() for one in config.text("layer_filter", "lora_layers").split(",") if one.strip()]
    is_regex = config.flag("layer_filter_regex", "lora_layers_regex")
    targets = [f".*(?:{one}).*" if is_regex else f".*{re.escape(one)}.*" for one in parts]
    # The UI fills the filter from the preset, and an empty one is every layer.
    if not targets and (preset := config.text("layer_filter_preset", "lora_layer_preset", default="full")) == "full":
        targets = [".*"]
    elif not targets and preset == "attn-only":
        targets = [".*attn.*"]
    elif not targets:
        targets = [UNET_TRANSFORMERS if draft.family in UNETS else "all-linear"]
        if draft.family not in UNETS and preset != "blocks":
            reason = "Every linear layer of the blocks is adapted. model.lora.targets chooses fewer."
            draft.note(Kind.MINOR, config.cite("layer_filter_preset", "lora_layer_preset"), reason)
    rank = config.whole("lokr_dim" if kind == "lokr" else "lora_rank", default=16, least=1)
    draft.lora(config, rank, config.number("lora_alpha", default=1), "lora_alpha", targets)
    if kind == "lokr":
        factor, is_whole = config.whole("lokr_decompose_factor", default=-1, least=-1), config.flag("lokr_full_matrix")
        if (scale := draft["model.lora.alpha"] / rank) != 1:
            reason = f"A layer whose matrices are both whole is scaled by 1 here, not by {scale:.3g}. Check the rate."
            draft.note(Kind.MAJOR if is_whole else Kind.MINOR, config.cite("lora_alpha", "lokr_dim"), reason)
        adapters.lokr(draft, config.cite("lokr_full_matrix"), factor, is_whole)
        if forms := [key for key in ("lokr_decompose_both", "lokr_use_tucker") if config.flag(key)]:
            draft.note(Kind.MINOR, config.cite(*forms), "The adapter has its plain form, without further factors.")
    draft["model.lora.dropout"] = config.number("dropout_probability") or None
    draft["model.lora.init"] = draft.path(config, "lora_model_name")


def _stops_early(draft: Draft, config: Config, part: str, usual_epochs: int) -> None:
    keys = f"{part}.stop_training_after", f"{part}.stop_training_after_unit"
    after = config.number(keys[0], default=usual_epochs)
    unit = config.text(keys[1], default="EPOCH" if usual_epochs else "NEVER")
    epochs = draft.given_count("train.epochs") or config.number("epochs", default=100)
    if after and unit != "NEVER" and (unit != "EPOCH" or after < epochs or draft.given_count("train.steps")):
        draft.note(Kind.MAJOR, config.cite(*keys), "What trains does so until the end of the run.")


def _text_encoders(draft: Draft, config: Config, scale: float) -> None:
    rates, usual = list[float](), config.number("learning_rate", default=3e-6)
    for at in range(_TEXT_ENCODERS.get(draft.family, 1)):
        part = f"text_encoder_{at + 1}" if at else "text_encoder"
        if dropout := config.number(f"{part}.dropout_probability"):
            draft["data.caption_dropout"] = draft["data.caption_dropout"] or dropout
            if draft.family in _TEXT_ENCODERS:
                reason = "data.caption_dropout drops a caption for all text encoders together."
                draft.note(Kind.MINOR, config.cite(f"{part}.dropout_probability"), reason)
        if not config.flag(f"{part}.include", default=True):
            draft.note(Kind.MAJOR, config.cite(f"{part}.include"), "All of the base's text encoders are used.")
        elif config.flag(f"{part}.train", default=True):
            cited = config.cite(f"{part}.train", f"{part}.learning_rate")
            if at >= _CLIPS.get(draft.family, 0):
                draft.note(Kind.MAJOR, cited, "The text encoder stays frozen: only CLIP trains, and only by LoRA.")
                continue
            rates.append(scale * config.number(f"{part}.learning_rate", default=usual))
            draft.text_encoder(cited, rates)
            if draft["model.lora.text_encoder"]:
                _stops_early(draft, config, part, 30)
    flags = [config.flag(f"text_encoder{end}.train", default=True) for end in ("", "_2")]
    if draft["model.lora.text_encoder"] and _CLIPS[draft.family] == 2 and not all(flags):
        draft.note(Kind.MAJOR, config.cite("text_encoder.train", "text_encoder_2.train"), "Both CLIPs train here.")


def _listed(draft: Draft, config: Config, key: str, file_key: str, if_missing: Kind) -> list[Config]:
    """The concepts or samples that are enabled."""
    usual = f"training_{key}/{key}.json"
    if config.peek(key) is not None:
        listed = config.items(key)
    elif file := config.referenced(config.text(file_key, default=usual)):
        listed = config.listed(read(file), key, file)
    else:
        if config.peek(file_key):
            reason = f"This file, with the {key}, was not found. Put it beside the config, and import again."
            draft.note(if_missing, config.cite(file_key), reason)
        return []
    for one in listed:
        one.ignore("" if one.flag("enabled", default=True) else ".*")
    return [one for one in listed if one.flag("enabled", default=True)]


def _data(draft: Draft, config: Config) -> None:
    found, held_out = list[Imported](), list[Imported]()
    validates, squares = config.flag("validation"), not config.flag("aspect_ratio_bucketing", default=True)
    for concept in _listed(draft, config, "concepts", "concept_file_name", Kind.TO_DO):
        kind = concept.text("type", default="VALIDATION" if concept.flag("validation_concept") else "STANDARD")
        if kind == "VALIDATION" and not validates:
            concept.ignore()
            continue
        sets, replaced_by = (held_out, None) if kind == "VALIDATION" else (found, draft.given_path)
        sets.append(one := _concept(draft, config, concept, replaced_by))
        one.options["max_aspect"] = 1 if squares else None
        if kind == "PRIOR_PREDICTION":
            one.options["regularization"] = True
            reason = (
                "These images are learnt, in half of the draws. OneTrainer's target there is the base's prediction."
            )
            draft.note(Kind.MAJOR, concept.cite("type"), reason)
    masks = _masks(draft, config)
    for one in (*found, *held_out):
        one.options |= masks
    data_sets.held_out(draft, held_out)
    data_sets.combine(draft, found)
    if not found:
        sides = _resolutions(draft, config, "resolution")
        draft["data.resolution"] = sides if sides[1:] else sides[0]
        for key, value in masks.items():
            draft[f"data.{key}"] = value
    if held_out:
        _interval(draft, config, "validation.every", "validate_after")


def _masks(draft: Draft, config: Config) -> dict[str, Any]:
    """The options of every data set."""
    if config.flag("custom_conditioning_image"):
        reason = (
            "OneTrainer reads these only for inpainting. To teach an edit with them, set data.references=-condlabel."
        )
        draft.note(Kind.SAME_WEIGHTS, config.cite("custom_conditioning_image"), reason)
    if not config.flag("masked_training"):
        return {}
    if config.flag("normalize_masked_area_loss"):
        reason = "The loss is not divided by the mask's mean, so a picture with a small mask weighs less."
        draft.note(Kind.MINOR, config.cite("normalize_masked_area_loss"), reason)
    if config.number("masked_prior_preservation_weight"):
        reason = "Outside the mask there is no loss against the base's own prediction."
        draft.note(Kind.MAJOR, config.cite("masked_prior_preservation_weight"), reason)
    return {"mask": "-masklabel", "mask_floor": config.number("unmasked_weight", default=0.1), "missing_masks": "white"}


def _resolutions(draft: Draft, config: Config, key: str) -> list[int]:
    sides = config.numbers(key, default=[512])
    sizes = [sides[:2]] if "x" in str(config.peek(key)) else [[side] for side in sides]
    return [data_sets.side_of(draft, config.cite(key), *size) for size in sizes]


def _concept(draft: Draft, config: Config, concept: Config, replaced_by: str | None) -> Imported:
    if not (path := draft.path(concept, "path", is_replaced=replaced_by is not None)):
        raise JobError(f"{concept.label}path is empty in {concept.file}. Give the concept's folder, or disable it.")
    own: dict[str, Any] = {
        "path": path,
        "weight": concept.number("loss_weight", default=1),
        "crop": "random" if concept.flag("image.enable_crop_jitter", default=True) else "center",
        "flip": concept.flag("image.enable_random_flip"),
        "shuffle_tags": concept.flag("text.enable_tag_shuffling"),
        "keep_tags": concept.whole("text.keep_tags_count", default=1),
    }
    overrides = concept.flag("image.enable_resolution_override")
    sides = _resolutions(draft, *((concept, "image.resolution_override") if overrides else (config, "resolution")))
    found = Imported(concept.cite("path"), own, sides, replaced_by)
    if concept.flag("text.tag_dropout_enable"):
        key, special = "text.tag_dropout_probability", "text.tag_dropout_special_tags_mode"
        if concept.text("text.tag_dropout_mode", default="FULL") != "RANDOM" or concept.is_on(special):
            reason = "Each tag is dropped alone here, all with the same chance, but for the first data.keep_tags."
            draft.note(Kind.MAJOR, concept.cite("text.tag_dropout_mode", special), reason)
        found.with_tag_dropout(draft, concept.cite(key), concept.number(key))
    if not concept.flag("include_subdirectories"):
        found.without_subfolders(draft)

    repeats, cited = concept.number("balancing", "repeats", default=1), concept.cite("balancing", "repeats")
    if concept.text("balancing_strategy") == "SAMPLES":
        if images := data_sets.samples_in({"path": replaced_by or path, "kohya_folders": False}):
            draft.note(Kind.CONVERTED, cited, f"From draws in an epoch to repeats of {images:,} images.")
        else:
            draft.note(Kind.TO_DO, cited, "The images could not be counted. Set the repeats that give so many draws.")
        repeats = repeats / images if images else 1
    own["repeats"] = max(1, round(repeats))
    if own["repeats"] != repeats:
        draft.note(Kind.MAJOR, cited, f"Repeats are whole numbers, so {repeats:.3g} became {own['repeats']}.")

    source, cited = concept.text("text.prompt_source", default="sample"), concept.cite("text.prompt_source")
    if source == "sample":
        own["caption_lines"] = True
    elif source == "filename":
        found.without_file_names(draft, cited)
    elif (file := concept.referenced(concept.text("text.prompt_path"))) and (content := read_text(file).strip()):
        own["default_caption"], *others = content.splitlines()
        if others:
            draft.note(Kind.MAJOR, concept.cite("text.prompt_path"), "Only its first line is used, as the caption.")
        if not found.folder or any(one != file for one in found.folder.glob("*.txt")):
            found.without_caption_files(draft, cited)
    else:
        draft.note(Kind.TO_DO, concept.cite("text.prompt_path"), "No caption was found here. Set data.default_caption.")
    concept.ignore(_IDLE_IN_A_CONCEPT)
    return found


def _rate_scale(draft: Draft, config: Config, each: int, accumulation: int, gpus: int) -> float:
    if (scaler := config.text("learning_rate_scaler", default="NONE")) == "NONE":
        return 1
    draft.note(Kind.CONVERTED, config.cite("learning_rate_scaler"), "train.learning_rate is the scaled rate.")
    factor = 1 if scaler == "GRADIENT_ACCUMULATION" else each * (gpus if "GLOBAL" in scaler else 1)
    return math.sqrt(factor * (1 if "BATCH" in scaler else accumulation))


def _optimizer(draft: Draft, config: Config, denoiser: str, scale: float, accumulation: int) -> None:
    names = [key for key in config.values if key.startswith("optimizer.")]
    arguments = config.child({key.partition(".")[2]: config.values.pop(key) for key in names}, "optimizer.")
    rate = config.number("learning_rate", default=3e-6)
    rate = scale * config.number(f"{denoiser}.learning_rate", default=rate)
    name = arguments.text("optimizer", default=config.text("optimizer", default="ADAMW"))
    if name.upper() == "ADAFACTOR":
        arguments.values |= {key: True for key in ("relative_step", "scale_parameter") if arguments.peek(key) is None}
    draft.optimizer(arguments.cite("optimizer"), name, rate, arguments)
    arguments.ignore(_IDLE_IN_THE_OPTIMIZER)

    schedule = config.text("learning_rate_scheduler", default="CONSTANT").lower()
    cycles, floor = config.number("learning_rate_cycles", default=1), config.number("learning_rate_min_factor")
    is_wave = schedule == "cosine_with_restarts"  # which rises again as slowly as it fell
    draft.schedule(config.cite("learning_rate_scheduler"), schedule.replace("hard_", ""), not is_wave, cycles, floor)
    warmup, cited = config.number("learning_rate_warmup_steps", default=200), config.cite("learning_rate_warmup_steps")
    if warmup > 1:
        draft.steps_of("train.warmup_steps", cited, int(warmup), accumulation)
    elif warmup > 0:
        draft.warmup_share(cited, warmup)
    is_off = config.values.get("clip_grad_norm", 1) is None
    draft["train.max_grad_norm"] = 0 if is_off else config.number("clip_grad_norm", default=None)
    if config.text("ema", default="OFF") != "OFF":
        decay, interval = config.number("ema_decay", default=0.999), config.whole("ema_update_step_interval", default=5)
        draft["train.ema_decay"] = round(abs(decay) ** (1 / max(1, interval)), 8)
        if interval > 1:
            reason = "The average is updated at every step, so its decay is raised to keep its span."
            draft.note(Kind.CONVERTED, config.cite("ema_decay", "ema_update_step_interval"), reason)
    draft.precision(config, "train_dtype")


def _loss(draft: Draft, config: Config) -> None:
    draft["train.noise_offset"] = config.number("offset_noise_weight") or None
    if config.is_on("huber_strength") and not config.number("mse_strength", default=1):
        draft["train.loss"], draft["train.huber_delta"] = "huber", config.number("huber_delta", default=1)
        draft.note(Kind.MINOR, config.cite("huber_strength"), "The loss is twice torch's Huber loss.")
    weighting = config.text("loss_weight_fn", default="CONSTANT")
    if weighting == "MIN_SNR_GAMMA" and draft.family not in FLOWS:
        draft["train.min_snr_gamma"] = config.number("loss_weight_strength", default=5)
    elif weighting != "CONSTANT":
        draft.note(Kind.MAJOR, config.cite("loss_weight_fn"), "All noise levels weigh the same in the loss.")
    shift = "auto" if config.flag("dynamic_timestep_shifting") else config.number("timestep_shift", default=1)
    if shift != 1 and draft.family not in FLOWS:
        cited = config.cite("timestep_shift", "dynamic_timestep_shifting")
        draft.note(Kind.MAJOR, cited, "Only a flow model's noise levels are shifted.")
    config.ignore("timestep_shift")
    if (kind := config.text("timestep_distribution", default="UNIFORM")) == "LOGIT_NORMAL":
        draft.timesteps("logit_normal", shift, config.number("noising_bias"), config.number("noising_weight") + 1)
        return
    draft.timesteps("uniform", shift)
    if kind != "UNIFORM":
        cited = config.cite("timestep_distribution", "noising_weight", "noising_bias")
        draft.note(Kind.MAJOR, cited, "The job's noise levels are uniform. The other choice is logit_normal.")


def _timestep_range(draft: Draft, config: Config) -> None:
    """OneTrainer shifts the levels after it has bounded them."""
    keys, shift = ("min_noising_strength", "max_noising_strength"), draft["train.timestep_shift"]
    low, high = shifted(config.number(keys[0]), shift), shifted(config.number(keys[1], default=1), shift)
    if (low, high) != (0, 1):
        draft.timestep_range(config.cite(*keys), low, high, draft["train.timesteps"] == "uniform" and shift != "auto")


def _interval(draft: Draft, config: Config, ours: str, key: str) -> None:
    usual = {"sample_after": "MINUTE", "backup_after": "MINUTE", "validate_after": "EPOCH"}.get(key, "NEVER")
    number, unit, cited = config.number(key), config.text(f"{key}_unit", default=usual), config.cite(key, f"{key}_unit")
    minutes = {"SECOND": 1 / 60, "MINUTE": 1, "HOUR": 60}.get(unit)
    if unit == "ALWAYS":
        draft[ours] = 1
    elif number <= 0 or unit == "NEVER":
        pass
    elif unit == "EPOCH":
        draft.every_epochs(ours, cited, number)
    elif unit == "STEP":  # which counts batches
        draft.steps_of(ours, cited, int(number), config.whole("gradient_accumulation_steps", default=1))
    elif minutes and key == "backup_after":
        draft["train.checkpoint_minutes"] = number * minutes
    else:
        draft.note(Kind.SAME_WEIGHTS, cited, f"This interval is not set by the clock. Set {ours}, in steps.")
