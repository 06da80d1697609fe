"""The job that an import is making, with the conversions that all trainers share."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from orchestrator.errors import JobError
from orchestrator.importing.config import Config, Setting
from orchestrator.importing.notes import Kind, Notes
from orchestrator.job.values import Length
from orchestrator.storage import is_uri
from orchestrator.text import count, redact

# The families, as the converters name them: sd, sdxl, pixart, and these.
FLOWS = ("sd3", "flux", "klein", "flux2", "qwen", "zimage", "sana", "krea2", "chroma", "ernie", "wan", "wan5b")
WANS = ("wan", "wan5b")
LIKE_FLUX = ("flux", "chroma")
"""Those that the trainers treat with FLUX.1's code."""
UNETS = ("sd", "sdxl")
WITH_CLIP = (*UNETS, "sd3", "flux")
GUIDED = ("flux", "flux2")
"""Those that are told their guidance."""
UNET_TRANSFORMERS = r"attentions\..*"
"""The layers that kohya's LoRA adapts: attention, feed-forward, and the projections around them."""
_FAMILIES = (
    "Stable Diffusion 1, 2 and 3, SDXL, PixArt, FLUX.1 with Kontext, FLUX.2, FLUX.3 klein, Qwen-Image with its "
    "editors, Krea 2, Chroma, ERNIE-Image, Z-Image and Sana, and of the video models Wan 2.1 and 2.2"
)
_PRECISIONS = {"bf16|bfloat_?16": "bf16", "fp16|float_?16": "fp16", "no|fp32|t?float_?32": "fp32"}


def shifted(level: float, shift: float | str | None) -> float:
    """A flow's noise level. `auto` counts as 3, which is about what the models have at 1024 px."""
    factor = 3 if isinstance(shift, str) else shift or 1
    return factor * level / (1 + (factor - 1) * level) if 0 < level < 1 and factor > 0 else level


class Draft:
    def __init__(self, gpus: int | None, given: Mapping[str, Any]) -> None:
        """`given` are the user's overrides, by dotted keys."""
        self.gpus, self.given, self.family = gpus, given, "sd"
        self.is_editor = False
        """Whether the model is its family's editor, such as Kontext, which is trained on pairs."""
        self.needs_first_frame = False
        """Whether it is a video model that draws nothing without one."""
        self.settings: dict[str, Any] = {}
        self.notes = Notes()
        self.note = self.notes.add
        self.steps_per_epoch: float | None = None
        """Known once the data is, where that is on this machine."""
        path = given.get("data.path")
        self.given_path: str | None = path if path is None or isinstance(path, str) else ""
        """The override that replaces the config's training data. It is empty where that is a list."""

    def is_given(self, key: str) -> bool:
        """Whether an override replaces what the config says of it."""
        return key in self.given or (key == "train.steps" and bool(self.given_count("train.epochs")))

    def given_count(self, key: str) -> int | None:
        try:
            return TypeAdapter(Length).validate_python(self.given.get(key))
        except ValidationError:  # it is not given, or the job's validation will say what is wrong
            return None

    def __setitem__(self, key: str, value: object) -> None:
        if value is not None and value != "":
            self.settings[key] = value

    def __getitem__(self, key: str) -> Any:
        return self.settings.get(key)

    # The model.

    @property
    def takes_references(self) -> bool:
        return self.is_editor or self.family in ("klein", "flux2")

    def cannot_train(self, settings: list[Setting], what: str) -> JobError:
        return JobError(
            f"This config trains {what} ({', '.join(map(str, settings))}), which orchestrator cannot, so no job was "
            f"written. It trains LoRAs, full fine-tunes and ControlNets of the image models {_FAMILIES}."
        )

    def method(self, name: str) -> str:
        self["model.method"] = self.given.get("model.method") or name
        return self["model.method"]

    def other_adapter(self, settings: list[Setting], name: str) -> None:
        if self.given.get("model.method") != "lora":
            remedy = "To import it as a plain LoRA, which is another model, add model.method=lora to the command"
            raise JobError(f"{self.cannot_train(settings, name)} {remedy}.")
        self.note(Kind.MAJOR, settings, f"A plain LoRA is trained in place of {name}. Check its rank and its rate.")

    def path(self, config: Config, *keys: str, may_be_on_hub: bool = False, is_replaced: bool = False) -> str:
        """As a job has it, whose relative paths start at the current folder."""
        if not (written := config.text(*keys)):
            return ""
        if is_replaced:  # the job will not have it, so it needs no note
            return str(next(iter(config.places(written)), redact(written)))
        if is_uri(written):
            if redact(written) != written:
                self.note(Kind.TO_DO, config.cite(*keys), "Its credentials are not copied. Put them in place of ***.")
            return redact(written)
        if not (places := config.places(written)):
            if may_be_on_hub and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(?<!\.safetensors)(?<!\.ckpt)", written):
                return written
            self.note(Kind.TO_DO, config.cite(*keys), "This path is not on this machine. Check it in the job.")
            plain = written.replace("\\", "/")
            return plain if re.match(r"[/~.]|\w:", plain) else f"./{plain}"  # or it might pass for a name on the hub
        if places[1:]:
            reason = f"This path may mean {' or '.join(map(str, places))}. The job has the first."
            self.note(Kind.TO_DO, config.cite(*keys), reason)
        elif not Path(written).is_absolute():
            self.note(Kind.CONVERTED, config.cite(*keys), "Found from here or from the config, and made absolute.")
        return str(places[0])

    def base(self, config: Config, *keys: str, default: str = "") -> None:
        if "model.path" in self.given:
            config.take(*keys)
            return
        self["model.path"] = path = self.path(config, *keys, may_be_on_hub=True) or default or "/path/to/model"
        if not (config.peek(*keys) or default):
            self.note(Kind.TO_DO, [], "The config names no base model. Set model.path.")
        elif path.endswith((".ckpt", ".gguf", ".sft")) or (
            path.endswith(".safetensors") and self.family not in (*UNETS, "flux", "qwen")
        ):
            reason = (
                "Such a file is not read. Set model.path to the model's hub id, or to a folder in diffusers' layout."
            )
            self.note(Kind.TO_DO, config.cite(*keys), reason)
        elif path.endswith(".safetensors") and self.is_editor and "model.config" not in self.given:
            reason = "An edit model's file looks like its sibling's. Set model.config to its diffusers model."
            self.note(Kind.TO_DO, config.cite(*keys), reason)

    def lora(self, config: Config, rank: int, alpha: float, alpha_key: str, targets: Sequence[str] | None) -> None:
        self["model.lora.rank"], self["model.lora.alpha"], self["model.lora.targets"] = rank, alpha, targets
        if config.peek(alpha_key) is None and alpha != rank:
            self.note(Kind.CONVERTED, config.cite(alpha_key), f"That is {alpha:g}, where here it would be the rank.")

    def convolutions(self, rank: int, alpha: float) -> None:
        """Of a UNet, as LoCon adapts them."""
        self["model.lora.conv_rank"], self["model.lora.conv_alpha"] = rank, alpha or rank

    def text_encoder(self, settings: list[Setting], rates: Sequence[float] = ()) -> None:
        """It is trained, at any `rates` of its own: one, or one for each CLIP. The draft has its optimiser."""
        if self["model.method"] != "lora" or self.family not in WITH_CLIP:
            self.note(Kind.MAJOR, settings, "The text encoder stays frozen: only CLIP trains, and only by LoRA.")
            return
        self["model.lora.text_encoder"] = True
        self.note(Kind.MINOR, settings, "CLIP is trained too, but here only its attention is adapted.")
        if set(rates) <= {self["train.learning_rate"]}:
            return
        if self["train.optimizer"] == "prodigy" or not all(0 < one < 0.1 for one in rates):
            theirs = " and ".join(f"{one:g}" for one in rates)
            reason = f"CLIP trains at the denoiser's rate, not at {theirs}. model.lora.text_encoder=false freezes it."
            self.note(Kind.MAJOR, settings, reason)
        else:
            self["train.text_encoder_learning_rate"] = list(rates) if len(set(rates)) > 1 else rates[0]

    def quantize(self, settings: list[Setting], name: str) -> None:
        if self["model.method"] != "lora":
            self.note(Kind.MINOR, settings, "Only the frozen base of a LoRA is quantised.")
            return
        kind = "int8" if re.search(r"int_?w?8", name) else "fp8" if re.search(r"(fp|float_?w?)8", name) else "nf4"
        self["model.quantize"] = kind
        if kind == "nf4" and not re.search(r"nf(loat_)?4", name):
            self.note(Kind.MINOR, settings, "There is no such format, so the base is held in nf4.")

    def precision(self, config: Config, key: str) -> None:
        given = config.text(key).lower()
        kind = next((ours for theirs, ours in _PRECISIONS.items() if re.fullmatch(theirs, given)), None)
        if given and (kind is None or (kind == "fp16" and self.family in ("sana", "qwen", "zimage", "ernie"))):
            self.note(Kind.MINOR, config.cite(key), "This model is not trained so. It is in bf16 where the GPU can.")
        else:
            self["train.precision"] = kind

    # Training.

    def batch(self, settings: list[Setting], each: int, accumulation: int, gpus: int | None = None) -> int:
        """`each` is the samples in one forward pass, and `gpus` what the config says. Returns the number of GPUs."""
        hint = "" if self.gpus or gpus else " The config does not say how many GPUs: for more, import with --gpus."
        gpus = self.gpus or gpus or 1
        self["train.batch_size"], self["train.micro_batch_size"] = each * accumulation * gpus, each
        factors = f"{each} in a pass × {accumulation} accumulated × {count(gpus, 'GPU')}"
        if given := self.given_count("train.batch_size"):
            self["train.micro_batch_size"] = max(one for one in range(1, min(each, given) + 1) if given % one == 0)
            self.note(Kind.CONVERTED, settings, f"The command's train.batch_size={given} replaces {factors}.")
        else:
            self.note(Kind.CONVERTED, settings, f"train.batch_size is for all GPUs together: {factors}.{hint}")
        return gpus

    def optimizer(
        self, settings: list[Setting], name: str, rate: float | None, arguments: Config, **usual: Any
    ) -> None:
        """`usual` are the trainer's own betas, eps and weight_decay for it, which `arguments` override."""
        plain = re.sub(r"[^a-z0-9]|paged|^(torch|bnb|ao|optimi)-|bf16$|32bit$|.*\.", "", name.lower())
        kind = "adamw8bit" if "8bit" in plain else "adamw"
        kind = "prodigy" if re.search("prodigy|dadapt", plain) else "adafactor" if "adafactor" in plain else kind
        if plain != kind:
            self.note(Kind.MAJOR, settings, f"The job has {kind} in its place, for which the rate may need changing.")
        if kind == "prodigy" and not (rate and rate >= 0.1):
            rate = 1.0
            self.note(Kind.CONVERTED, settings, "Prodigy finds the rate itself, so train.learning_rate is 1.")
        elif kind != "prodigy" and not (rate and rate < 0.1):
            rate = 1e-4
            self.note(Kind.TO_DO, settings, f"The config has no rate that {kind} can use. Choose train.learning_rate.")
        self["train.learning_rate"], self["train.optimizer"] = rate, kind
        decay = usual.get("weight_decay", 0.01 if "adamw" in plain else 0.0)
        self["train.weight_decay"] = arguments.number("weight_decay", default=decay)
        if kind == "adafactor":
            arguments.ignore("decouple")
            if arguments.is_on("relative_step", "scale_parameter"):
                reason = (
                    "Adafactor takes steps of train.learning_rate, and does not scale them itself. Check that rate."
                )
                self.note(Kind.MAJOR, arguments.cite("relative_step", "scale_parameter"), reason)
            return
        first, second, *_ = *arguments.numbers("betas", default=usual.get("betas", ())), 0.9, 0.999
        betas = [arguments.number("beta1", default=first), arguments.number("beta2", default=second)]
        self["train.betas"] = None if betas == [0.9, 0.999] else betas
        self["train.epsilon"] = arguments.number("eps", default=usual.get("eps"))
        if kind != "prodigy" or arguments.is_on("decouple") or not self["train.weight_decay"]:
            arguments.ignore("decouple")
        if plain == "prodigy":
            unlike = [key for key in ("use_bias_correction", "safeguard_warmup") if not arguments.flag(key)]
            for key in unlike:
                self.note(Kind.MINOR, arguments.cite(key), "This is always on here, as Prodigy's authors advise.")

    def schedule(
        self, settings: list[Setting], name: str, is_same: bool = True, cycles: float = 1, floor: float = 0
    ) -> None:
        """`name` is ours, or one that has no counterpart. `floor` is a share of the peak."""
        nearest = "cosine" if "sine" in name else "linear" if name in ("linear", "polynomial", "rex") else "constant"
        is_same &= name == nearest or (name == "cosine_with_restarts" and cycles == round(cycles))
        if name == "cosine_with_restarts":
            nearest, self["train.lr_cycles"] = name, round(cycles) if round(cycles) > 1 else None
        self["train.lr_schedule"] = nearest = "constant" if floor >= 1 else nearest
        self["train.lr_floor"] = floor if floor > 0 and nearest != "constant" else None
        if not is_same:
            self.note(Kind.MAJOR, settings, f"There is no such schedule. The job's is {nearest}.")

    def warmup_share(self, settings: list[Setting], share: float) -> None:
        if self.is_given("train.warmup_steps"):
            return
        steps, epochs = self.given_count("train.steps"), self.given_count("train.epochs")
        if not (steps or epochs):
            steps, epochs = self["train.steps"], self["train.epochs"]
        steps = steps or math.ceil((self.steps_per_epoch or 0) * (epochs or 0))
        if not steps:
            reason = f"The images could not be counted. Set train.warmup_steps to {share:.1%} of the run's steps."
            self.note(Kind.TO_DO, settings, reason)
        else:
            self["train.warmup_steps"] = round(share * steps)
            self.note(Kind.CONVERTED, settings, f"train.warmup_steps is {share:.1%} of about {steps:,.0f} steps.")

    def steps_of(self, key: str, settings: list[Setting], number: int, in_one: int) -> None:
        """For a number that the trainer counts `in_one` times in each of our steps."""
        if self.is_given(key):
            return
        if number:
            self[key] = math.ceil(number / in_one)
        if number and in_one > 1:
            self.note(Kind.CONVERTED, settings, f"Divided by {in_one}: that many are counted in one optimiser step.")

    def every_epochs(self, key: str, settings: list[Setting], epochs: float) -> None:
        if self.is_given(key):
            return
        if self.steps_per_epoch:
            self[key] = max(1, round(epochs * self.steps_per_epoch))
            self.note(Kind.CONVERTED, settings, f"An epoch is about {self.steps_per_epoch:,.0f} steps.")
        else:
            self.note(Kind.SAME_WEIGHTS, settings, f"The images could not be counted. Set {key}, in steps.")

    def timesteps(self, kind: str, shift: float | str, mean: float = 0, deviation: float = 1) -> None:
        self["train.timesteps"], self["train.timestep_shift"] = kind, shift if self.family in FLOWS else None
        if kind == "logit_normal":
            self["train.logit_mean"], self["train.logit_std"] = mean or None, None if deviation == 1 else deviation
        if shift == "auto" and self.family in ("klein", "flux2", "zimage"):
            self.note(Kind.MINOR, [], "The shift of the noise levels is 3 for this model, whatever the image's size.")

    def timestep_range(self, settings: list[Setting], low: float, high: float, is_same: bool) -> None:
        """Unless it `is_same`, the trainer squeezes its whole distribution into the range."""
        if (low, high) == (0, 1):
            return
        self["train.timestep_range"] = [round(min(1, max(0, one)), 4) for one in (low, high)]
        reason = "train.timestep_range has the noise levels after any shift, from 0 for none to 1 for pure noise."
        self.note(Kind.CONVERTED, settings, reason)
        if not is_same:
            reason = "Within the range the noise levels keep their odds here, so they are spread a little otherwise."
            self.note(Kind.MINOR, settings, reason)

    def zero_terminal_snr(self, settings: list[Setting]) -> None:
        if self.family in FLOWS:  # for which the trainers ignore it too
            return
        if self.given.get("model.prediction", self["model.prediction"]) in ("v_prediction", "sample"):
            self["model.zero_terminal_snr"] = True
        else:
            reason = "The noise schedule is the base's: model.zero_terminal_snr needs model.prediction=v_prediction."
            self.note(Kind.MAJOR, settings, reason)

    def trackers(self, config: Config, key: str, project_key: str) -> None:
        names = set(re.findall(r"[\w-]+", str(config.take(key) or "").lower())) - {"none", "tensorboard"}
        if known := sorted({"wandb" if name in ("all", "true") else name for name in names} & {"wandb", "mlflow"}):
            self["tracking.to"] = ["tensorboard", *known]
            self["tracking.project"] = re.sub(r"[^\w .-]", "-", config.text(project_key))[:128]
        elif names - {"false"}:
            self.note(Kind.SAME_WEIGHTS, config.cite(key), "The trackers are tensorboard, wandb and mlflow.")
        config.ignore(re.escape(project_key))
