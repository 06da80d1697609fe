"""The settings of a recipe that do not suit the resolved job: its rates, noise levels, noise schedule and captions."""

from collections.abc import Iterator

from orchestrator.job import Job
from orchestrator.models import experts, noise_levels
from orchestrator.models.families.stable_diffusion import StableDiffusion
from orchestrator.models.family import Family
from orchestrator.models.io import expert_files
from orchestrator.training.rates import text_encoder_factors

_TEXT_RATE = "train.text_encoder_learning_rate"
_FEWEST_STEPS = 0.05


def refusals(job: Job, family: Family) -> Iterator[str]:
    model, train, title = job.model, job.train, family.title
    clips = family.clip_parts if family.trains_clips else ()
    if isinstance(train.text_encoder_learning_rate, tuple) and len(clips) == 1:
        yield f"{title} has one CLIP. Give {_TEXT_RATE} as one number."
    if train.optimizer == "prodigy" and set(text_encoder_factors(train, clips).values()) - {1}:
        yield f"Prodigy finds one rate for all weights. Remove {_TEXT_RATE}, or choose another train.optimizer."
    if model.zero_terminal_snr and family.flow:
        yield f"{title} is a flow model, whose last level is pure noise already. Remove model.zero_terminal_snr."
    if model.zero_terminal_snr and family.scheduler_config.get("prediction_type", "epsilon") == "epsilon":
        yield (
            "model.zero_terminal_snr makes the last timestep pure noise, where a prediction of the noise says nothing "
            "of the image, and sampling divides by zero. Set model.prediction=v_prediction, or remove it."
        )
    if isinstance(family, StableDiffusion):
        layers = family.parts.config("text_encoder").get("num_hidden_layers", 12)
        if family.clip_skip > layers:
            yield f"model.clip_skip is {family.clip_skip}, but this CLIP has only {layers} layers. Lower it."
    if family.experts:
        yield from _of_experts(job, family)
    else:
        yield from expert_files.for_one_denoiser(family.parts.merged, "model.merge")
    low, high = train.timestep_range
    if low < high and not noise_levels.is_uniform(train, family.flow):
        for side in job.data.resolutions:
            shift = train.timestep_shift if family.flow else 1
            shift = family.shift(*family.latent_shape(side, side)[1:]) if shift == "auto" else shift
            if noise_levels.LevelRange.of(train, family.flow, shift).share < noise_levels.LEAST_SHARE:
                yield (
                    f"The logit-normal distribution has next to no noise levels from {low:g} to {high:g}. Widen "
                    "train.timestep_range, or set train.timesteps=uniform."
                )


def _of_experts(job: Job, family: Family) -> Iterator[str]:
    train, both = job.train, len(family.trained_experts) > 1
    for expert in family.trained_experts:
        (low, high), other = expert.levels(train), next(one for one in family.experts if one != expert)
        serves = f"The {expert.title} serves the noise levels from {expert.low:g} to {expert.high:g}"
        if low > high or (low == high and train.timestep_range[0] < train.timestep_range[1]):
            yield f"{serves}, and train.timestep_range has none of them. Widen that, or set model.expert={other.name}."
        elif (low < high or both) and experts.mass(family, train, expert) < noise_levels.LEAST_SHARE:
            remedy = f"Change train.timestep_shift or train.timesteps, or set model.expert={other.name}"
            yield f"{serves}, and the job's distribution has next to none of them. {remedy}."
    if both and train.optimizer == "prodigy":
        yield (
            "Prodigy finds one rate for all weights, and a step trains only one expert's. Choose another "
            "train.optimizer, or train each expert in a run of its own with model.expert."
        )
    if job.model.from_scratch and not both:
        yield "model.from_scratch leaves no trained expert to sample with beside this one. Remove model.expert."
    for file in family.parts.merged:
        if not expert_files.expert_of(file):
            yield f"{expert_files.unnamed(file, 'model.merge')}. For both, give it under each name."


def unused(job: Job, family: Family) -> Iterator[tuple[list[str], str, str]]:
    """The settings without effect, the reason, and any remedy other than removing them."""
    model, train, title = job.model, job.train, family.title
    if train.text_encoder_learning_rate and not family.trains_clips:
        can_train = family.clip_parts and model.method == "lora"
        yield [_TEXT_RATE], "no text encoder trains", "Set model.lora.text_encoder=true" if can_train else ""
    if model.expert != "both" and not family.experts:
        yield ["model.expert"], f"this {title} model has one denoiser", ""
    if model.task != "auto" and not family.frame_multiple:
        yield ["model.task"], f"{title} is an image model", ""
    if train.lr_cycles > 1 and train.lr_schedule != "cosine_with_restarts":
        yield ["train.lr_cycles"], f"train.lr_schedule is {train.lr_schedule}", "Set that to cosine_with_restarts"
    if train.lr_floor and train.lr_schedule == "constant":
        yield ["train.lr_floor"], "train.lr_schedule is constant", "Choose one that falls"
    if model.clip_skip and not (isinstance(family, StableDiffusion) and family.clip_skip == model.clip_skip):
        reason = "always reads the same layer of CLIP" if family.clip_parts else "has no CLIP"
        yield ["model.clip_skip"], f"{title} {reason}", ""
    if model.caption_tokens > 75 and family.clip_chunks == 1:
        reason = f"reads up to {family.caption_tokens} tokens, in one piece" if family.captioned else "has no CLIP"
        yield ["model.caption_tokens"], f"{title} {reason}", ""


def warnings(job: Job, family: Family) -> Iterator[str]:
    config, train = family.scheduler_config, job.train
    for expert, share in experts.shares(family, train).items():
        if share < _FEWEST_STEPS:
            remedy = "For more, change train.timestep_shift, or train it in a run of its own with model.expert"
            yield f"The {expert.title} gets {share:.2%} of the steps, as of the job's noise levels. {remedy}."
    count = config.get("num_train_timesteps", 1000)
    ends_in_noise = config.get("rescale_betas_zero_snr") and noise_levels.timestep_bounds(train, count)[1] == count - 1
    if train.min_snr_gamma and ends_in_noise and config.get("prediction_type", "epsilon") != "epsilon":
        yield (
            "Under zero terminal SNR, train.min_snr_gamma gives the last timestep no weight and those before it next "
            "to none, so the model does not learn to start from pure noise. Remove train.min_snr_gamma."
        )
