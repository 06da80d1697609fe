"""The commands that use a run's weights."""

from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import RunPath, messages_shown
from orchestrator.text import printable


def sample(
    run: RunPath,
    to: Annotated[str, typer.Option(help="The folder for the images: a path, s3:// or gs://.")],
    prompt: Annotated[list[str] | None, typer.Option(help="May be repeated. Default: validation.prompts.")] = None,
    control: Annotated[list[str] | None, typer.Option(help="For a ControlNet, an image for each prompt.")] = None,
    count: Annotated[int, typer.Option(min=1, help="Images for each prompt.")] = 4,
    steps: Annotated[int | None, typer.Option(min=1, max=1000, help="Default: validation.inference_steps.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, help="Default: validation.guidance_scale.")] = None,
    seed: int = 0,
    step: Annotated[int | None, typer.Option(help="Use this step's snapshot or checkpoint.")] = None,
) -> None:
    """Draw images with a run's model."""
    with messages_shown():
        paths = orchestrator.Run(run).sample(
            to, prompt or (), count=count, steps=steps, guidance=guidance, seed=seed, step=step, controls=control or ()
        )
    for path in paths:
        print(printable(str(path)))


def export(
    run: RunPath,
    to: Annotated[str, typer.Option(help="A new folder, or for kohya a .safetensors file: a path, s3:// or gs://.")],
    format: Annotated[str, typer.Option(help="diffusers, kohya (ComfyUI and A1111) or merged.")] = "diffusers",
    step: Annotated[int | None, typer.Option(help="A snapshot's or checkpoint's. Default: the newest.")] = None,
    ema: Annotated[bool, typer.Option(help="Take the moving average, where the run kept one.")] = True,
    dtype: Annotated[
        str | None, typer.Option(help="fp32, bf16 or fp16. Default: fp32, and copied parts as they are.")
    ] = None,
) -> None:
    """Write a run's weights for other programs."""
    with messages_shown():
        print(printable(str(orchestrator.Run(run).export(to, format, step=step, ema=ema, dtype=dtype))))


COMMANDS = [sample, export]
