"""A pipeline's parts, and where each comes from: the model's folder, a single file, or a replacement."""

import re
import shutil
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from orchestrator.errors import JobError, RunError
from orchestrator.job import Model
from orchestrator.models.io import expert_files, layout, pipeline_index, tokenizers
from orchestrator.models.io.files import ModelFiles
from orchestrator.models.io.single_file import SAME_SHAPES, SingleFile
from orchestrator.models.io.weights import load_whole
from orchestrator.models.types import Json, ModelMixin, Tokenizer, dtype
from orchestrator.storage import Location

_ONE_FILE = (".safetensors", ".ckpt", ".pt", ".pth", ".bin", ".gguf")
LORA_FILE = "pytorch_lora_weights.safetensors"
_MOST_PADDING = 10**6  # transformers gives a tokenizer of no stated length one of 10**30
_PROCESSOR = re.compile(r"transformers\.\w+(?<!Image)Processor")
_UNSAID = {
    "StableDiffusionPipeline": "Stable Diffusion 2, whose file does not say what it predicts",
    "WanPipeline": "a Wan whose file does not say whether it is 2.1 or an expert of 2.2",
}
Source = SingleFile | tuple[ModelFiles, str]


def is_one_file(path: str) -> bool:
    return Location.parse(path).name.lower().endswith(_ONE_FILE)


def lora_file(path: str, key: str) -> SingleFile:
    """`path` is the file, or the folder or the run that holds it."""
    names = (LORA_FILE, f"model/{LORA_FILE}", "adapter_model.safetensors")  # the last is peft's
    inside = [] if is_one_file(path) else [Location.parse(path) / name for name in names]
    return SingleFile.find(next((one.uri for one in inside if one.exists()), path), key)


def lora_files(path: str, key: str) -> tuple[SingleFile, ...]:
    """As `lora_file`. The folder or the run of a model with experts holds a file for each."""
    for folder in () if is_one_file(path) else (Location.parse(path), Location.parse(path) / "model"):
        if files := [file for name in expert_files.NAMES.values() if (file := folder / name).exists()]:
            return tuple(SingleFile.find(one.uri, key) for one in files)
    return (lora_file(path, key),)


def lora_uri(path: str, key: str) -> str:
    """Of the one file, or of the folder with several."""
    first, *others = lora_files(path, key)
    return (first.location.parent if others else first.location).uri


@dataclass(frozen=True)
class Parts:
    files: ModelFiles
    """The configs, and the weights of every part that is not replaced."""
    index: Json
    """model_index.json, or a lone denoiser's config."""
    single: SingleFile | None = None
    replaced: dict[str, Source] = field(default_factory=dict)
    merged: tuple[SingleFile, ...] = ()
    """LoRAs that are added into the weights as they load."""

    @staticmethod
    def find(model: Model) -> "Parts":
        single, path, expected = None, model.path, None
        if is_one_file(model.path):
            single = SingleFile.find(model.path, "model.path")
            expected, usual = single.layout()
            if not (path := model.config or usual or ""):
                cause = f"{single.location} is {_UNSAID[expected]}"
                raise JobError(f"{cause}. Set model.config to the diffusers model that it was trained from.")
        elif model.config:
            raise JobError("model.config is for a model.path that is a single file. Remove it.")
        files = ModelFiles.find(path, model.revision, "model.config" if single else "model.path")
        index = pipeline_index.of(files) or files.config("config.json")
        if index is None:
            raise JobError(f"The model {files} has no model_index.json. Give a model in diffusers' layout.")
        if single and index.get("_class_name") not in (expected, *SAME_SHAPES.get(expected or "", ())):
            raise JobError(f"{single.location} is for a {expected}, and model.config {files} is not one. Correct it.")
        replaced: dict[str, Source] = dict.fromkeys(single.parts() & set(index), single) if single else {}
        if model.vae:
            replaced["vae"] = _vae(model.vae)
        merged = tuple(file for one in model.merge for file in lora_files(one, "model.merge"))
        return Parts(files, index, single, replaced, merged)

    def __str__(self) -> str:
        return str(self.single.location if self.single else self.files)

    def has(self, part: str) -> bool:
        return pipeline_index.is_part(self.index.get(part))

    def is_processor(self, part: str) -> bool:
        """Whether it is a tokenizer and an image processor in one, whose folder has the files of both."""
        return self.has(part) and bool(_PROCESSOR.fullmatch(".".join(self.index[part])))

    def config(self, part: str, name: str = "config.json") -> Json:
        source = self.replaced.get(part)
        files, folder = source if isinstance(source, tuple) else (self.files, part)
        if (config := files.config(f"{folder}/{name}".lstrip("/"))) is None:
            raise JobError(f"The model {files} has no {folder}/{name}. Download the whole model again.")
        return config

    def identity(self, parts: list[str]) -> str:
        """Changes whenever the weights or settings of any of them do."""
        own = [part for part in parts if part not in self.replaced]
        marks = [self.files.identity(own)] if own else []
        for part in parts:
            if isinstance(source := self.replaced.get(part), SingleFile):
                marks += [source.identity, repr(sorted(self.config(part).items()))]
            elif source:
                marks.append(source[0].identity([source[1]]))
        return "+".join([*marks, *(one.identity for one in self.merged if parts != ["vae"])])

    def class_of(self, part: str) -> type[ModelMixin]:
        library, name = self.index[part]
        if self.is_processor(part) and not find_spec("torchvision"):
            from orchestrator.models.io.processors import WITHOUT_TORCHVISION  # which imports torch

            if name in WITHOUT_TORCHVISION:
                return WITHOUT_TORCHVISION[name]
        # Only these are imported: a model's files do not get to name code to run.
        module = import_module(library) if library in ("diffusers", "transformers") else None
        if (cls := getattr(module, name, None)) is None:
            raise JobError(f"The {part} of {self} is a {library}.{name}, which is unknown. Upgrade that library.")
        return cls

    def load(self, part: str, **options: dtype) -> ModelMixin:
        source, cls = self.replaced.get(part), self.class_of(part)
        if isinstance(source, SingleFile):
            return source.load(cls, part, self.config(part), options["dtype"])
        files, folder = source or (self.files, part)
        if options.keys() == {"dtype"}:
            return load_whole(files, cls, folder, options["dtype"])
        return files.load(cls, folder, **options)

    def tokenizer(self, part: str, padded: bool) -> Tokenizer:
        """`padded` is for one whose captions are padded to its own length. The part may be a processor."""
        try:
            tokenizer = self.load(part)
            fault = tokenizers.fault(getattr(tokenizer, "tokenizer", tokenizer))
        except (JobError, RunError):
            raise
        except Exception as error:  # the tokenizers library raises no narrower class
            reason = str(error).strip().partition("\n")[0][:200]
            raise self.bad_tokenizer(part, f"it does not load ({reason})") from None
        if not fault and padded and tokenizer.model_max_length > _MOST_PADDING:
            fault = "its tokenizer_config.json gives no model_max_length"
        if fault:
            raise self.bad_tokenizer(part, fault)
        return tokenizer

    def copy_processor(self, part: str, to: Path) -> None:
        """Saving it would leave out what did not load for lack of torchvision."""
        self.tokenizer(part, padded=False)  # which brings its files to this node
        to.mkdir(parents=True)
        for file in (self.files.root() / part).iterdir():
            if layout.is_small(file.name):
                shutil.copyfile(file, to / file.name)

    def check_tokenizer_files(self) -> None:
        """What a folder's listing shows, so that the commonest damage is found without torch."""
        if self.files.revision:
            return
        for part in [part for part in self.index if part.startswith("tokenizer") and self.has(part)]:
            if not self.has(part.replace("tokenizer", "text_encoder")):  # as in Stable Diffusion 3 without its T5
                continue
            names = [entry.path for entry in (Location.parse(self.files.path) / part).walk() if entry.size]
            if fault := tokenizers.missing_file(self.index[part][1], names):
                raise self.bad_tokenizer(part, fault)
        if self.has("processor") and self.index["processor"][1].startswith("Qwen"):
            names = [entry.path for entry in (Location.parse(self.files.path) / "processor").walk() if entry.size]
            if not {"preprocessor_config.json", "processor_config.json"} & set(names):
                raise self.bad_tokenizer("processor", "its preprocessor_config.json is missing or empty")
            if fault := tokenizers.missing_file("Qwen2Tokenizer", names):
                raise self.bad_tokenizer("processor", fault)

    def bad_tokenizer(self, part: str, fault: str) -> JobError:
        remedy = f"Restore the folder {part}, or download it again, and run the same command"
        return JobError(f"The {part} of the model {self.files} cannot read captions: {fault}. {remedy}.")


def _vae(path: str) -> Source:
    if is_one_file(path):
        file = SingleFile.find(path, "model.vae")
        if "vae" not in file.parts():
            raise JobError(f"model.vae {file.location} holds no VAE. Correct it.")
        return file
    name, _, revision = path.rpartition("@") if "@" in path and "://" not in path else (path, "", "")
    pinned = revision and not Location.parse(path).exists()
    files = ModelFiles.find(name if pinned else path, revision or None, "model.vae")
    return files, "vae" if files.config("model_index.json") else ""
