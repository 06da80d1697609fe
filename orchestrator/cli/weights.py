"""The commands that use a run's weights."""

import json
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import AsJson, RunPath, messages_shown
from orchestrator.errors import JobError
from orchestrator.text import printable

_EACH = "Once for all prompts, or once for each."


def sample(
    run: RunPath,
    to: Annotated[str, typer.Option(help="The folder for the images: a path, s3:// or gs://.")],
    prompt: Annotated[list[str] | None, typer.Option(help="May be repeated. Default: validation.prompts.")] = None,
    control: Annotated[list[str] | None, typer.Option(help="For a ControlNet, an image for each prompt.")] = None,
    reference: Annotated[
        list[str] | None,
        typer.Option(help="A picture to edit, or a video's first frame. Each prompt gets all that are given."),
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="Images or videos for each prompt.")] = 4,
    steps: Annotated[int | None, typer.Option(min=1, max=1000, help="Default: validation.inference_steps.")] = None,
    guidance: Annotated[float | None, typer.Option(min=0, help="Default: validation.guidance_scale.")] = None,
    negative_prompt: Annotated[list[str] | None, typer.Option(help=f"What to steer away from. {_EACH}")] = None,
    true_cfg_scale: Annotated[
        float | None, typer.Option(min=0, help="How far FLUX.1 steers away from a negative prompt. Default: 4.")
    ] = None,
    size: Annotated[list[str] | None, typer.Option(help=f"Width and height, such as 768x512. {_EACH}")] = None,
    frames: Annotated[
        list[int] | None, typer.Option(help=f"Of a video; 1 draws a picture. Default: validation.frames. {_EACH}")
    ] = None,
    lora_strength: Annotated[list[float] | None, typer.Option(help=f"0 is the base, 1 as trained. {_EACH}")] = None,
    seed: Annotated[
        list[int],
        typer.Option(
            help="Given once, the pictures' seeds are derived from it. Once for each prompt, as --exact-seed."
        ),
    ] = [0],  # noqa: B006
    exact_seed: Annotated[
        list[int] | None,
        typer.Option(help=f"torch's seed for a prompt's first picture, as a picture records it. {_EACH}"),
    ] = None,
    step: Annotated[
        str | None,
        typer.Option(help="A kept step, or 0 for the base. 'all', or a list such as 500,1000, draws a sheet."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Draw images or videos with a run's model."""
    if exact_seed and seed != [0]:
        raise JobError("Give --seed or --exact-seed, not both.")
    with messages_shown():
        paths = orchestrator.Run(run).sample(
            to,
            prompt or (),
            count=count,
            steps=steps,
            guidance=guidance,
            seed=exact_seed or (seed if seed[1:] else seed[0]),
            step=step,
            controls=control or (),
            references=reference or None,
            negative_prompt=negative_prompt or None,
            size=size or None,
            frames=frames or None,
            lora_strength=lora_strength or None,
            true_cfg_scale=true_cfg_scale,
        )
    files = [str(path) for path in paths]
    print(json.dumps({"files": files}) if as_json else "\n".join(map(printable, files)))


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
