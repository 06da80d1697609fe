"""What an import tells its user, and the notes on the keys that no conversion used."""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum

from orchestrator.importing.config import SECRET, Config, Setting, is_off
from orchestrator.text import printable


class Kind(IntEnum):
    """In the order of their consequence."""

    TO_DO = 0
    MAJOR = 1
    MINOR = 2
    UNKNOWN = 3
    SAME_WEIGHTS = 4
    CONVERTED = 5


_SECTIONS = {
    "to_do": ("To do before training", [Kind.TO_DO]),
    "changes_the_model": (
        "Changes the model, since it is carried over in part or not at all",
        [Kind.MAJOR, Kind.MINOR, Kind.UNKNOWN],
    ),
    "same_model": ("Not carried over, with the same model", [Kind.SAME_WEIGHTS]),
    "converted": ("Converted", [Kind.CONVERTED]),
}

# The patterns match a key's last part, or all of it, in any of the trainers.
_UNNEEDED = (
    r".*(cache|caching|offload|xformers|dynamo|compile|fsdp|deepspeed|ramtorch|tensorboard|_swap|fused|workers).*|"
    r".*(gradient_checkpointing|device|_threads|debug|verbose|console_log|prefetch|foreach|fuse_qkv).*|"
    r".*(_port|(vae|encoder|read|write|processing)_batch_size)|delete_\w+_images|"
    r"(log(?!_cosh)|logging|ddp|zero3|metadata|async|tracker|disable_mmap)_.*|.*attention_(backend|mechanism)|sdpa?|mem_eff_.*|"
    r"(low|high)_?v?ram|split_mode|save_state(_on_train_end)?|gpu_ids|num_machines|multi_gpu|zero_stage|no_metadata|"
    r"training_comment|config_file|__version|id|name|uuid|sqlite_db_path|performance_log_every|use_ui_logger|"
    r"quantize_via|allow_tf32|i_know_what_i_am_doing|disable_benchmark|skip_file_discovery|unload_text_encoder|meta\..*"
)
_REASONS = [
    (
        Kind.MAJOR,
        r"conditioning_data_dir",
        "These images are read for a ControlNet, or under masked_loss as masks. For the latter, set data.mask.",
    ),
    (
        Kind.MAJOR,
        r"assistant_lora_path|accuracy_recovery_adapter",
        "No helping adapter is loaded. A distilled model loses its speed in training without one: train its base.",
    ),
    (
        Kind.MAJOR,
        r"timestep_bias_strategy|content_or_style",
        "train.timesteps, train.logit_mean, train.timestep_shift and train.timestep_range shape the noise levels.",
    ),
    (
        Kind.MAJOR,
        r"(diff_output|blank_prompt)_preservation|inverted_mask_prior|do_(differential_)?guidance(_loss)?",
        "There is no loss against the base's own prediction. Regularisation images serve a like end.",
    ),
    (
        Kind.MAJOR,
        r"train_text_encoder|learning_rate_te\d?|train_t5xxl|additional_embeddings|embedding\..*",
        "Of the text encoders only CLIP trains, and only by LoRA. No embedding is trained.",
    ),
    (
        Kind.MAJOR,
        r"(ignore|only)_if_contains|train_(\w+_)?block(s|_indices)|(conv_)?block_(dims|alphas)|(network_reg|in|emb)_dims|"
        r"(context|x)_(attn|mlp|mod)_dim",
        "Choose these layers with model.lora.targets and their ranks with rank_pattern, by diffusers' names.",
    ),
    (
        Kind.MAJOR,
        r"block_lr|\w+_lr_weight|loraplus_.*|network_reg_lrs",
        "All of the denoiser's layers have one rate.",
    ),
    (
        Kind.MAJOR,
        r"(transformer|prior|unet)\.model_name|unet_path|pretrained_(transformer|unet)_model_name_or_path",
        "The denoiser is that of model.path. For a single file, give it there, and the rest as model.config.",
    ),
    (
        Kind.MAJOR,
        r"bypass_guidance_embedding",
        "A model that has a guidance embedding is always given model.guidance in training.",
    ),
    (
        Kind.MINOR,
        r"clip_skip|text_encoder(_\d)?_layer_skip",
        "Only Stable Diffusion 1 and 2 take model.clip_skip. Others use the layer that their pipeline does.",
    ),
    (
        Kind.MINOR,
        r"debiased_estimation_loss|scale_v_pred_loss_like_noise_pred|v_pred_like_loss|(mae|log_cosh|huber)_strength",
        "The loss has no such term or weighting. train.loss takes a function of your own.",
    ),
    (
        Kind.MINOR,
        r"multires_noise_iterations|adaptive_noise_scale|noise_offset_random_strength|ip_noise_gamma\w*|"
        r"input_perturbation|perturbation_noise_weight|generalized_offset_noise",
        "The noise is plain, apart from train.noise_offset.",
    ),
    (
        Kind.MINOR,
        r"scale_weight_norms|rank_dropout|module_dropout",
        "The only such regularisers are model.lora.dropout and train.weight_decay.",
    ),
    (
        Kind.MINOR,
        r"(text_encoder_\d_|text_encoder_|tokenizer_)?(max_token_length|sequence_length|max_length)|"
        r"t5xxl_max_token_length|weighted_captions|apply_\w+_attn_mask|attention_mask|flux_attention_masked_training",
        "Captions are encoded as the model's pipeline does it, and cut at its length or at model.caption_tokens.",
    ),
    (
        Kind.MINOR,
        r"caption_(suffix|separator|filter_list)|token_warmup_step|tag_delimiter|"
        r"(keep_tokens|secondary)_separator|caps_randomize_enable|random_triggers|replacements",
        "Captions stay as written, with commas between tags. A caption stage in data.stages can change them.",
    ),
    (Kind.MINOR, r"caption_dropout_every_n_epochs|\w+_dropout_rate", "Only data.caption_dropout drops captions."),
    (
        Kind.MINOR,
        r"color_aug|face_crop_aug_range|augment\w+|flip_y|random_scale|enable_(random|fixed)_\w+",
        "Images are only cropped and mirrored. An image stage in data.stages can do more.",
    ),
    (
        Kind.MINOR,
        r"(minimum|maximum)_(image_size|aspect_ratio)|target_downsample_size|max_num_samples",
        "Every image is scaled to its bucket. A filter in data.stages can leave some out, and see data.upscale.",
    ),
    (
        Kind.MINOR,
        r"(bucket_reso_steps|bucket_tolerance|aspect_bucket_\w+|crop_aspect_buckets|resize_interpolation)",
        "Buckets follow from data.resolution and data.max_aspect, and scaling is bicubic.",
    ),
    (Kind.MINOR, r"probability|data_backend_sampling", "A data set's share follows from its size and its repeats."),
    (Kind.MINOR, r"network_weight|network_multiplier", "The LoRA trains at strength 1."),
    (
        Kind.MINOR,
        r"lr_(scheduler_(type|args|timescale|params\..*)|decay_steps)",
        "A schedule takes only train.warmup_steps, train.lr_cycles and train.lr_floor.",
    ),
    (Kind.MINOR, r"optimizer(_args|_params|_config)?\..*", "The optimiser takes only betas, epsilon and weight_decay."),
    (
        Kind.MINOR,
        r"validation_split",
        "No image is held out. validation.holdout takes a number of them.",
    ),
    (Kind.MINOR, r"full_(fp|bf)16|lora_weight_dtype|base_model_default_dtype", "Trained weights stay in fp32."),
    (
        Kind.MINOR,
        r"clip_[lg]|t5xxl|te_name_or_path|extras_name_or_path",
        "The text encoders are those of model.path, or for a single file without them of model.config.",
    ),
    (
        Kind.MINOR,
        r"resume(_from_checkpoint)?|continue_last_backup|initial_(step|epoch)|start_step",
        "The other trainer's state is not read, and the same command carries a run on. model.lora.init takes a LoRA.",
    ),
    (
        Kind.SAME_WEIGHTS,
        r"output_(dir|name|model_destination)|training_folder|workspace_dir|save_filename_prefix",
        "The model goes to model/ in the run folder: runs/ and the job's name, unless output is set.",
    ),
    (
        Kind.SAME_WEIGHTS,
        r"save_(model_as|precision|format)|use_safetensors|save\.dtype|output_(dtype|model_format)|lora_format",
        "'orchestrator export RUN --format kohya --dtype fp16' writes other formats and precisions.",
    ),
    (
        Kind.SAME_WEIGHTS,
        r"save_(last_n_\w+|n_epoch_ratio|skip_first)|max_step_saves_to_keep",
        "Snapshots are taken every train.snapshot_every steps, and all are kept.",
    ),
    (
        Kind.SAME_WEIGHTS,
        r".*(huggingface|_hub|hub_model|hf_(repo|private)|model_card|webhook).*|cloud",
        "Nothing is uploaded or sent. model/ has a model card, and 'hf upload' publishes it.",
    ),
    (
        Kind.SAME_WEIGHTS,
        r"(sample|validat|eval|num_eval|max_validation)\w*(\..*)?|samples\[\d+\]\..*|\w+_first_sample|non_ema_sampling",
        "Samples are drawn with the model's own scheduler, before the first step and as the validation section says.",
    ),
    (Kind.SAME_WEIGHTS, r"(wandb_)?run_name", "A run is tracked under its folder's name."),
]
_MATTER_WHEN_OFF = ("probability", "transformer_only", "vb_loss_strength", "decouple")
_SECRET = "Secrets are not copied. Set HF_TOKEN, WANDB_API_KEY or the AWS variables where the job runs."
_UNKNOWN = "There is no counterpart, or it is not known what this does."


@dataclass
class Notes:
    _settings: dict[tuple[Kind, str], dict[Setting, None]] = field(default_factory=dict)
    unneeded: list[str] = field(default_factory=list)
    """The keys that need no counterpart, or that were off."""
    used: list[str] = field(default_factory=list)
    """Those that the conversion took as they are."""

    def add(self, kind: Kind, settings: list[Setting], reason: str) -> None:
        self._settings.setdefault((kind, reason), {}).update(dict.fromkeys(settings))

    def account_for(self, top: Config, neutral: dict[str, object]) -> None:
        """Give each key its place. `neutral` has the values at which the trainer's keys do nothing of their own."""
        used, unneeded, left = [], [], []
        for config in top.all():
            for key, value in config.values.items():
                names, last = (key, config.label + key, key.rpartition(".")[2]), key.rpartition(".")[2]
                is_idle = is_off(value) and (value is None or last not in _MATTER_WHEN_OFF)
                is_idle |= key in config.ignored or (last in neutral and _equals(value, neutral[last]))
                if key in config.used:
                    used.append(config.label + key)
                elif SECRET.search(key.lower()) and not is_off(value):
                    self.add(Kind.SAME_WEIGHTS, [Setting(config.label + key)], _SECRET)
                elif is_idle or re.fullmatch(_UNNEEDED, key) or re.fullmatch(_UNNEEDED, last):
                    unneeded.append(config.label + key)
                else:
                    fits = (at for at, row in enumerate(_REASONS) if any(re.fullmatch(row[1], one) for one in names))
                    left.append((next(fits, len(_REASONS)), config, key))
        for at, config, key in sorted(left, key=lambda one: one[0]):
            kind, _, reason = _REASONS[at] if at < len(_REASONS) else (Kind.UNKNOWN, "", _UNKNOWN)
            self.add(kind, [config.setting(key, is_known=kind < Kind.UNKNOWN)], reason)
        noted = {one.key for settings in self._settings.values() for one in settings}
        self.used, self.unneeded = [key for key in used if key not in noted], unneeded

    def _of(self, kinds: list[Kind]) -> list[tuple[list[Setting], str]]:
        return [(list(own), note[1]) for kind in kinds for note, own in self._settings.items() if note[0] == kind]

    def to_dict(self) -> dict[str, object]:
        found: dict[str, object] = {
            name: [{"settings": dict(settings), "reason": reason} for settings, reason in self._of(kinds)]
            for name, (_, kinds) in _SECTIONS.items()
        }
        return found | {"unneeded": self.unneeded, "used": self.used}

    def lines(self) -> Iterator[str]:
        for title, kinds in _SECTIONS.values():
            if notes := self._of(kinds):
                yield from ("", f"{title}:")
            for settings, reason in notes:
                yield from _wrapped(", ".join(map(str, settings)), "- ", "  ")
                yield from _wrapped(reason, "    " if settings else "- ", "    " if settings else "  ")

    def unneeded_lines(self) -> Iterator[str]:
        """A saved config has hundreds, so each section is named once."""
        sections: dict[str, dict[str, None]] = {"": {}}
        for key in self.unneeded:
            section, _, name = re.sub(r"\[\d+]", "[]", key).rpartition(".")
            sections.setdefault(section, {})[name] = None
        if self.unneeded:
            yield from ("", "These need no counterpart, or were off:")
            listed = (f"{section}: " * bool(section) + ", ".join(names) for section, names in sections.items() if names)
            yield from _wrapped("; ".join(listed), "  ")


def _equals(value: object, neutral: object) -> bool:
    try:
        return str(value).lower() == str(neutral).lower() or float(str(value)) == neutral
    except ValueError:
        return False


def _wrapped(text: str, first: str, rest: str = "  ") -> list[str]:
    """Lines that are safe in a terminal and in a YAML comment."""
    plain = printable(" ".join(text.split()))
    return textwrap.wrap(plain, 116, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False)
