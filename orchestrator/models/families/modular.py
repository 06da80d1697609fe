"""What families share whose pipeline in diffusers is a `ModularPipeline`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

from PIL.Image import Image

from orchestrator.errors import JobError
from orchestrator.lazy import diffusers
from orchestrator.models.family import Family, Guidance, Modules
from orchestrator.models.io import pipeline_index
from orchestrator.models.types import Json, Pipeline, dtype


class ModularFamily(Family):
    default_scheduler: ClassVar[Json]
    """The config of the one that the pipeline makes, where the model has none."""
    unused_blocks: ClassVar[tuple[str, ...]] = ()
    """Those that would rewrite a prompt."""

    def read_configs(self) -> None:
        index = self.files.optional_config(pipeline_index.MODULAR) or {}
        for part in (self.denoiser_folder, "vae", *self.text_parts, "tokenizer"):
            config = f"{part}/{'tokenizer_config' if part == 'tokenizer' else 'config'}.json"
            if not (self.parts.has(part) and (part in self.parts.replaced or self.files.config(config))):
                place = pipeline_index.source(index.get(part)).get("pretrained_model_name_or_path")
                raise JobError(
                    f"The model {self.parts} has no {part} of its own{f', and names {place}' if place else ''}. Load "
                    "it with diffusers' ModularPipeline and load_components, and train what save_pretrained writes."
                )
        super().read_configs()

    def read_scheduler_config(self) -> Json:
        return super().read_scheduler_config() if self.parts.has("scheduler") else dict(self.default_scheduler)

    def blocks(self) -> Any:
        blocks = getattr(diffusers, self.pipeline_class().default_blocks_name)()
        for name in self.unused_blocks:
            blocks.sub_blocks.pop(name)
        return blocks

    def pipeline(self, modules: Modules, cls: type | None = None) -> Pipeline:
        pipeline = (cls or self.pipeline_class())(self.blocks())
        own = self.parts.class_of("scheduler") if self.parts.has("scheduler") else type(pipeline.scheduler)
        given = {"tokenizer": self.tokenizer("text_encoder"), "scheduler": own.from_config(self.scheduler_config)}
        pipeline.update_components(**given | dict(modules.items()))
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def load_pipeline(self, path: Path, precision: dtype) -> Pipeline:
        return self.load_pipeline_by_parts(path, precision)

    def loading_code(self, variable: str, revision: str | None = None, with_vae: bool = False) -> Iterator[str]:
        """For the model card: the lines that make `pipeline` from the model that `variable` names, and any `vae`."""
        yield f"blocks = diffusers.{self.pipeline_class().default_blocks_name}()"
        yield from (f'blocks.sub_blocks.pop("{name}")  # it would rewrite the prompt' for name in self.unused_blocks)
        yield f"pipeline = blocks.init_pipeline({variable})"
        pinned = f"revision={revision!r}, " if revision else ""
        yield f"pipeline.load_components(pretrained_model_name_or_path={variable}, {pinned}dtype=dtype)"
        if with_vae:
            yield "pipeline.update_components(vae=vae)"

    def generate(
        self, pipeline: Pipeline, prompts: Sequence[str], side: int, guidance: float, **options: Any
    ) -> list[Image]:
        """The pipeline takes one prompt, and its guider holds the scale."""
        side = self.sample_side(side)
        options = {"height": side, "width": side} | options
        generators, guider = options.pop("generator", [None] * len(prompts)), pipeline.guider
        pipeline.update_components(guider=guider.new(guidance_scale=guidance))
        try:
            return [
                pipeline(prompt=prompt, generator=generator, output="images", **options)[0]
                for prompt, generator in zip(prompts, generators, strict=True)
            ]
        finally:
            pipeline.update_components(guider=guider)

    def sampling_options(self, prompts: int, guidance: float) -> dict[str, object]:
        return {}

    def negative_options(self, pipeline: Pipeline, prompts: int, guidance: Guidance) -> dict[str, object]:
        return {"negative_prompt": guidance.negative_prompt}
