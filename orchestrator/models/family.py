"""What the loop needs from a kind of model. The loop never asks which kind it has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from orchestrator.errors import JobError
from orchestrator.models.files import ModelFiles

if TYPE_CHECKING:
    from torch import Generator, Tensor, dtype, nn

    from orchestrator.job import Lora
    from orchestrator.models.objectives import Diffusion


class Family(ABC):
    """Construction reads only configs. Each part's weights load apart, when they are first needed."""

    title: ClassVar[str]
    pipelines: ClassVar[tuple[str, ...]]
    """The `_class_name`s, of pipelines or of a lone denoiser, that this family trains."""
    encoders: ClassVar[tuple[str, ...]] = ()
    """`vae` for a latent model, and `text_encoder` for one that reads captions."""
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    max_aspect: ClassVar[float] = 4
    halves_frozen_weights: ClassVar[bool] = True
    """Whether LoRA's frozen base is held at the training precision."""

    resolution: int
    """The side, in pixels, that the model was made for."""
    multiple: int
    """An image's sides must be multiples of this."""
    text_values: int = 0
    """Numbers in one encoded caption."""
    denoiser_folder: str
    denoiser_config: dict[str, Any]
    scheduler_config: dict[str, Any]

    def __init__(self, files: ModelFiles) -> None:
        self.files = files

    @property
    def captioned(self) -> bool:
        return "text_encoder" in self.encoders

    def _config(self, name: str) -> dict[str, Any]:
        if (config := self.files.config(name)) is None:
            raise JobError(f"The model {self.files} has no {name}. Download the whole model again.")
        return config

    def objective(self) -> Diffusion:
        from orchestrator.models.objectives import Diffusion

        return Diffusion.of(self.scheduler_config)

    @abstractmethod
    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """(channels, height, width) of what the denoiser sees for an image of this size."""

    @abstractmethod
    def denoiser_class(self) -> Any: ...

    def encoder_identity(self, name: str) -> str:
        """Changes whenever an encoder's weights or settings do."""
        return self.files.identity([name, "tokenizer"] if name == "text_encoder" else [name])

    def load_encoder(self, name: str, precision: dtype) -> nn.Module:
        raise NotImplementedError(f"{self.title} has no {name}")

    def encode_images(self, vae: Any, pixels: Tensor) -> Tensor:
        """Pixels (n, 3, height, width) in [-1, 1] to moments: the mean and the deviation, stacked as channels."""
        raise NotImplementedError(f"{self.title} has no VAE")

    @abstractmethod
    def latents(self, encoded: Tensor, noise: Tensor | None) -> Tensor:
        """What gets noised: a normalised draw from the moments, or the pixels where there is no VAE."""

    def tokenize(self, captions: Sequence[str]) -> dict[str, Tensor]:
        """At a fixed padded length, so that a bucket's inputs always have the same shapes."""
        return {}

    def encode_captions(self, encoder: Any, tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError(f"{self.title} reads no captions")

    @abstractmethod
    def predict(self, denoiser: Any, noisy: Tensor, timesteps: Tensor, inputs: Mapping[str, Tensor]) -> Tensor:
        """The denoiser's output. `inputs` has what `encode_captions` gave."""

    @abstractmethod
    def pipeline(self, denoiser: nn.Module, encoders: Mapping[str, nn.Module]) -> Any:
        """diffusers' own pipeline around parts that are already loaded."""

    @abstractmethod
    def generate(
        self, pipeline: Any, prompts: Sequence[str], generators: list[Generator], side: int, steps: int, guidance: float
    ) -> list[Any]:
        """One PIL image for each prompt."""

    @abstractmethod
    def export(self, denoiser: Any, lora: Lora | None, side: int, folder: Path) -> None:
        """Write what stock diffusers loads."""

    @abstractmethod
    def load_export(self, folder: Path) -> Any:
        """The pipeline of an export, by diffusers' public calls alone."""
