"""Checkpoints in one .safetensors file, with the original tensor names, as model sites share them."""

import hashlib
import json
import re
import socket
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.errors import JobError
from orchestrator.lazy import torch
from orchestrator.models.io import checksums, scales, wan_files
from orchestrator.models.io.checksums import Checksum
from orchestrator.models.io.files import locate
from orchestrator.models.types import Json, ModelMixin, Tensors, dtype
from orchestrator.storage import Location
from orchestrator.storage.copies import local_copy

_MAX_HEADER_BYTES = 100 << 20
_PREFIX = "model.diffusion_model."
_QWEN = r"(model\.diffusion_model\.)?transformer_blocks\.0\.txt_mod\.1\."
_DENOISER = rf"(model\.diffusion_model\.)?(input_blocks|double_blocks)\.|{_QWEN}|{wan_files.MARK}"
_TIMESTEP_ZERO = r"(.*\.)?__index_timestep_zero__"  # ComfyUI's mark of Qwen-Image-Edit 2511
_GUIDANCE = r"(.*\.)?guidance_in\."
_UNUSED = "text_encoders."  # FLUX's and Qwen-Image's, which come from `model.config`
_PREDICTION_NOTES = ("modelspec.prediction_type", "modelspec.predict_key")  # kohya's and ComfyUI's
_PARTS = {
    "unet": _DENOISER,
    "transformer": _DENOISER,
    "vae": r"(first_stage_model\.|vae\.)?encoder\.conv_in\.",
    "text_encoder": r"cond_stage_model\.|conditioner\.embedders\.0\.",
    "text_encoder_2": r"conditioner\.embedders\.1\.",
}
# The first pattern that a tensor's name matches gives the kind of pipeline, and the repository with its configs.
_LAYOUTS = (
    (_GUIDANCE, "FluxPipeline", "black-forest-labs/FLUX.1-dev"),
    (r"(.*\.)?vector_in\.", "FluxPipeline", "black-forest-labs/FLUX.1-schnell"),
    (_TIMESTEP_ZERO, "QwenImageEditPlusPipeline", "Qwen/Qwen-Image-Edit-2511"),
    (_QWEN, "QwenImagePipeline", "Qwen/Qwen-Image"),
    (r"conditioner\.embedders\.1\.", "StableDiffusionXLPipeline", "stabilityai/stable-diffusion-xl-base-1.0"),
    (r"cond_stage_model\.model\.", "StableDiffusionPipeline", None),  # 2.x may predict either noise or velocity
    (r"cond_stage_model\.transformer\.", "StableDiffusionPipeline", "stable-diffusion-v1-5/stable-diffusion-v1-5"),
)
# These would match one of the layouts above.
_LOOKALIKES = {r"(.*\.)?double_stream_modulation_img\.": "FLUX.2", r".*\.addition_t_embedding\.": "Qwen-Image-Layered"}
SAME_SHAPES = {
    "FluxPipeline": ("FluxKontextPipeline",),
    "QwenImagePipeline": ("QwenImageEditPipeline", "QwenImageEditPlusPipeline"),
    "WanPipeline": ("WanImageToVideoPipeline",),
}
"""The models whose files cannot be told from their sibling's, so that only `model.config` selects them."""


@dataclass(frozen=True)
class SingleFile:
    """Any one file of weights, on a disk or in storage."""

    location: Location
    version: str
    # The driver fills this before it sends the model to the workers.
    _checksums: list[Checksum] = field(default_factory=list, compare=False, repr=False)

    @staticmethod
    def find(path: str, key: str) -> "SingleFile":
        """`key` is the setting that names it."""
        location, entry = locate(path, key, "Correct it")
        if entry is None or not location.name.endswith(".safetensors"):
            raise JobError(f"{key} must be a .safetensors file, as other kinds can run code: {location}. Convert it.")
        file = SingleFile(location, entry.version)
        length = int.from_bytes(location.read(0, 8), "little")
        try:
            tensors = [one for name, one in file.header().items() if name != "__metadata__"]
            whole = 8 + length + max(one["data_offsets"][1] for one in tensors) == entry.size
            whole &= all(one["dtype"].isupper() and min([0, *one["shape"]]) == 0 for one in tensors)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            whole = False
        if not whole:
            raise JobError(f"{key} {location} is cut off, or is not a safetensors file. Download it again.")
        return file

    def header(self) -> Json:
        length = int.from_bytes(self.location.read(0, 8), "little")
        return json.loads(self.location.read(8, min(length, _MAX_HEADER_BYTES)))

    def checksum(self, earlier: Checksum | None = None) -> Checksum:
        """From the first call on, `on_disk` goes by the content, so the file may be touched or copied back."""
        self._checksums.append(checksums.of(self.location, self._checksums[-1] if self._checksums else earlier))
        return self._checksums[-1]

    def on_disk(self) -> Path:
        node = socket.gethostname()
        if (entry := self.location.stat() if self.location.exists() else None) is None:
            remedy = "Restore it. On several nodes, keep it in object storage or on a shared file system"
            raise JobError(f"The node {node} cannot see {self.location}. {remedy}.")
        first = self._checksums[0] if self._checksums else None
        if not (self.checksum().content == first.content if first else entry.version == self.version):
            raise JobError(
                f"{self.location} has changed since this command began, or differs on the node {node}. "
                "Restore it, and run the same command again."
            )
        if self.location.is_local:
            return Path(self.location.path)
        name = hashlib.sha256(self.identity.encode()).hexdigest()[:32]
        return local_copy(self.location, f"models/{name}/{self.location.name}")

    @property
    def identity(self) -> str:
        return f"{self.location}@{self.version}"

    def parts(self) -> frozenset[str]:
        names = self.header()
        return frozenset(part for part, pattern in _PARTS.items() if any(re.match(pattern, name) for name in names))

    def layout(self) -> tuple[str, str | None]:
        """The pipeline's class, and the repository that has its configs where that is certain."""
        names, this = self.header(), f"model.path {self.location}"
        scales.find({name: entry for name, entry in names.items() if not name.startswith(_UNUSED)}, this)
        if any(re.match(r".*(lora_(down|A)\.|\.(lokr|hada)_w1)", name) for name in names):
            raise JobError(f"{this} is a LoRA. Give it as model.lora.init or model.merge.")
        remedy = "Give other models in diffusers' layout"
        for pattern, title in _LOOKALIKES.items():
            if any(re.match(pattern, name) for name in names):
                raise JobError(f"{this} is {title}, whose single files are not read. {remedy}.")
        if any(re.match(wan_files.MARK, name) for name in names):
            return wan_files.layout(names, this)
        for pattern, pipeline, repository in _LAYOUTS:
            if any(re.match(pattern, name) for name in names):
                return pipeline, repository
        raise JobError(f"{this} is no Stable Diffusion, SDXL, FLUX.1, Qwen-Image or Wan checkpoint. {remedy}.")

    def scheduler_settings(self) -> Json:
        """What trainers note in a checkpoint by adding an empty tensor."""
        marks = {"v_pred": ("prediction_type", "v_prediction"), "ztsnr": ("rescale_betas_zero_snr", True)}
        names = self.header()
        return dict(setting for mark, setting in marks.items() if mark in names)

    def prediction(self) -> str | None:
        """What the file's marks and notes say that it predicts. Any one of them is enough for velocity."""
        header = self.header()
        notes = {name: str(note).strip().lower() for name, note in (header.get("__metadata__") or {}).items()}
        noted = [notes.get(name, "") for name in _PREDICTION_NOTES]
        marked = "v_pred" in header or notes.get("ss_v_parameterization") == "true"
        if marked or any(re.match(r"v($|[-_ ]|pred|elocity)", note) for note in noted):
            return "v_prediction"
        return "epsilon" if "epsilon" in noted else None

    def is_edm(self) -> bool:
        """Playground 2.5 has `edm_mean` and `edm_std`, and CosXL `edm_vpred.sigma_max`."""
        return any(re.search(r"(^|\.)edm_", name) for name in self.header())

    def embeds_guidance(self) -> bool:
        return any(re.match(_GUIDANCE, name) for name in self.header())

    def gives_references_timestep_zero(self) -> bool:
        return any(re.match(_TIMESTEP_ZERO, name) for name in self.header())

    def load(self, cls: type[ModelMixin], part: str, config: Json, precision: dtype) -> ModelMixin:
        from safetensors import safe_open

        from orchestrator.models.io import casting, deferred

        entries = self._entries_of(part)
        if getattr(cls, "_keep_in_fp32_modules", None):  # which diffusers would round with the rest of such a file
            deferred.fill(module := casting.cast(self.unread(cls, part, config, torch.float32), precision))
            return module
        if scales.find(entries, str(self.location)) or any(one.get("dtype") in scales.FP8 for one in entries.values()):
            deferred.fill(module := self.unread(cls, part, config, precision))
            return module
        with safe_open(self.on_disk(), "pt") as file:  # mapped, so what needs no conversion is not copied
            tensors = {name: file.get_tensor(name) for name in filter(scales.is_weight, entries)}
        return self._converted(tensors, cls, part, config, precision)

    def unread(self, cls: type[ModelMixin], part: str, config: Json, precision: dtype) -> ModelMixin:
        """As `load` gives it, but with weights that are `Deferred`."""
        from orchestrator.models.io import unread_file

        tensors = unread_file.tensors(self.on_disk(), self._entries_of(part), str(self.location))
        return self._converted(tensors, cls, part, config, precision)

    def _entries_of(self, part: str) -> Json:
        """The header, without a FLUX file's other parts, which diffusers would take for stray weights."""
        header = {name: entry for name, entry in self.header().items() if not name.startswith(_UNUSED)}
        of_vae = {name: entry for name, entry in header.items() if name.startswith("vae.")}
        if part == "vae" and of_vae:
            return of_vae | {"__metadata__": header.get("__metadata__") or {}}
        return {
            name: entry or {}
            for name, entry in header.items()
            if not (name in of_vae or re.match(_TIMESTEP_ZERO, name))
        }

    def _converted(
        self, tensors: Tensors, cls: type[ModelMixin], part: str, config: Json, precision: dtype
    ) -> ModelMixin:
        from diffusers.loaders.single_file_utils import create_diffusers_clip_model_from_ldm

        tensors = {name.removeprefix("vae."): one for name, one in tensors.items()}
        if any(re.match(_QWEN, name) for name in tensors):  # diffusers takes its names as they are
            tensors = {name.removeprefix(_PREFIX): one for name, one in tensors.items()}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            try:
                if part.startswith("text_encoder"):
                    loaded = create_diffusers_clip_model_from_ldm(cls, tensors, "", folder, precision, True)
                else:
                    loaded = cls.from_single_file(tensors, config=folder, local_files_only=True, dtype=precision)
                if not any(parameter.is_meta for parameter in loaded.parameters()):
                    return loaded.to(precision)
                reason = "some of its weights are missing"
            except (ValueError, KeyError, RuntimeError) as error:
                reason = str(error).strip().partition("\n")[0][:300]
        raise JobError(f"The {part} in {self.location} does not fit its configuration ({reason}). Check model.config.")
