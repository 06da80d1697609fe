"""PixArt-α and PixArt-Σ: a transformer that predicts noise, with T5."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

from orchestrator.models import tensors
from orchestrator.models.family import Family, Modules
from orchestrator.models.types import Inputs, ModelMixin, ModuleDict, Pipeline, Tensor, Tensors


class PixArt(Family):
    title = "PixArt"
    pipelines = ("PixArtAlphaPipeline", "PixArtSigmaPipeline")
    flow = False
    control_kind = "latents"

    def read_configs(self) -> None:
        super().read_configs()
        config, alpha = self.denoiser_config, self.parts.index["_class_name"] == self.pipelines[0]
        self.patch, self.caption_tokens = config.get("patch_size", 2), 120 if alpha else 300
        self.resolution = config.get("sample_size", 128) * self.reduction
        self.text_values = self.caption_tokens * (config.get("caption_channels") or 4096)
        self._reads_size = alpha and config.get("sample_size", 128) == 128
        # The pipeline cleans captions where these are installed, and otherwise only lowers their case.
        self._cleans = all(map(find_spec, ("bs4", "ftfy")))

    def encoder_identity(self, name: str) -> str:
        suffix = f"+{self.caption_tokens}+{self._cleans}" if name == "text_encoder" else ""
        return super().encoder_identity(name) + suffix

    def encode_captions(self, encoders: ModuleDict, captions: Sequence[str], tokens: Inputs) -> Tensors:
        options = {"clean_caption": self._cleans, "max_sequence_length": self.caption_tokens}
        text, mask, *_ = self.pipeline(encoders).encode_prompt(list(captions), False, **options)
        return {"text": text * mask[..., None], "mask": mask.bool()}

    def predict(self, denoiser: ModelMixin, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        height, width = (side * self.reduction for side in noisy.shape[2:])
        sizes = {"resolution": (height, width), "aspect_ratio": (height / width,)}
        added = {name: tensors.constants(one, noisy) if self._reads_size else None for name, one in sizes.items()}
        text = {"encoder_hidden_states": inputs["text"], "encoder_attention_mask": inputs["mask"]}
        prediction = denoiser(noisy, timestep=timesteps, added_cond_kwargs=added, return_dict=False, **text)[0]
        return prediction[:, : self.channels]  # the rest is a learned variance

    def controlnet_class(self) -> type[ModelMixin]:
        from orchestrator.models.families.pixart_control import PixArtControlNet

        return PixArtControlNet

    def new_controlnet(self, denoiser: ModelMixin) -> ModelMixin:
        return self.controlnet_class().from_transformer(denoiser)

    def controlled(self, denoiser: ModelMixin, controlnet: ModelMixin, control: Tensor) -> Callable[..., object]:
        return partial(controlnet, denoiser, control)

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        pipeline = super().pipeline(modules, cls)
        if "controlnet" not in modules:
            return pipeline
        from orchestrator.models.families.pixart_control import PixArtControlNetPipeline

        return PixArtControlNetPipeline(pipeline, modules["controlnet"])

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        return {"guidance_scale": guidance, "use_resolution_binning": False, "clean_caption": self._cleans}
