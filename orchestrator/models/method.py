"""What is trained, and how it is exported. A method is one file in `methods`, and a line in `registry.METHODS`.

A job is checked before torch is imported, so a method takes it from `lazy`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar

from orchestrator import registry
from orchestrator.job import Job, Model, Train
from orchestrator.lazy import torch
from orchestrator.models import experts
from orchestrator.models.family import Family
from orchestrator.models.io import expert_files
from orchestrator.models.types import Inputs, Module, ModuleDict, Tensor, dtype

KOHYA_FILE = "lora.safetensors"


class Method(ABC):
    title: str
    export_formats: ClassVar[tuple[str, ...]]
    """A finished run exports `diffusers`."""
    fields: ClassVar[tuple[str, ...]] = ()
    """With `control`, the family reads control images. Other fields reach every method."""
    freezes_base: ClassVar[bool] = True
    can_shard: ClassVar[bool] = True
    builds_on_outline: bool = False
    """Whether its base may be the denoiser alone, and `build` neither reads nor replaces any of its weights."""
    restored: Collection[str] = ()
    """The names of a checkpoint's weights that will replace those of `build`, so that it needs no file for them."""
    export_dtype: dtype | None = None
    """What `--dtype` asks for. `export` need not heed it: files in another precision are converted afterwards."""
    seed: int = 0
    """For `export`: that with which the run's model was built."""

    def __init__(self, family: Family, model: Model) -> None:
        self.family, self.model = family, model

    def check(self, job: Job) -> Iterator[str]:
        """What keeps the job from running with this method."""
        yield from ()

    def check_unused(self, job: Job) -> Iterator[str]:
        """For a job that has another method: the settings that need this one."""
        yield from ()

    def resolve(self) -> dict[str, object]:
        """Its own settings, as the run folder keeps them."""
        return {}

    def memory_remedies(self, train: Train, workers: int) -> list[str]:
        return []

    def load_base(self, frozen: dtype) -> dict[str, Module]:
        """The pretrained parts that a step runs, by their names in the pipeline. Of experts, one at a time."""
        return {self.family.denoiser_folder: self.family.load(self.family.denoiser_folder, torch.float32)}

    @abstractmethod
    def build(self, modules: dict[str, Module], frozen: dtype) -> None:
        """Add to the base, and freeze what does not train. Weights that train are fp32, and the rest `frozen`."""

    def predict(self, modules: ModuleDict, noisy: Tensor, timesteps: Tensor, inputs: Inputs) -> Tensor:
        part = expert.part if (expert := experts.of_inputs(self.family, inputs)) else self.family.denoiser_folder
        return self.family.predict(modules[part], noisy, timesteps, inputs)

    @abstractmethod
    def export(self, weights: Inputs, format: str, side: int, folder: Path) -> None:
        """A checkpoint's weights, into an empty folder. `side` is the resolution that they were trained at.

        A method of this package, or any under sharding, gets a mapping that fetches each weight when it is asked for.
        """

    def kohya_files(self) -> dict[str, str]:
        """Those that `export` writes in that format, by what tells their names apart for the user."""
        trained = self.family.trained_experts
        return {f"_{one.name}": expert_files.NAMES[one.name] for one in trained} or {"": KOHYA_FILE}

    def for_export(self, weights: Inputs) -> Inputs:
        """Of an unsharded run. Another package's `export` may need a real dictionary, as safetensors does."""
        return weights if self.export.__module__.startswith("orchestrator.") else dict(weights)

    def starting_from(self, exported: str) -> Model:
        """The settings under which the model is built with the weights of an export that is no whole pipeline."""
        return self.model


def method_of(family: Family, model: Model) -> Method:
    return registry.load(registry.METHODS["full" if model.method == "auto" else model.method])(family, model)
