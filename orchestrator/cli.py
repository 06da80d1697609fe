"""The `orchestrator` command. Exit status 0 is success, 2 an error in the job or its data, and 1 the rest."""

import functools
import gc
import json
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import typer

import orchestrator
from orchestrator.errors import JobError, RunError
from orchestrator.full_disk import explaining_full_disk
from orchestrator.logs import log, shown_by
from orchestrator.text import printable

app = typer.Typer(
    help="Fine-tune diffusion models, with CPU actors that keep the GPUs fed.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[Path, typer.Argument(help="A YAML job file.")]
OptionalJobFile = Annotated[
    Path | None, typer.Argument(help="A YAML job file, to check its model, data and output too.")
]
RunPath = Annotated[str, typer.Argument(help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as train.steps=200.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object, and nothing else.")]
_PRUNE = "Delete other encoders' entries, then the oldest beyond cache.max_gb."


def _print_version(wanted: bool) -> None:
    if wanted:
        from orchestrator.doctor.machine import installed

        print(f"orchestrator {installed('orchestrator') or '(not installed, run from its folder)'}")
        raise typer.Exit


def _messages_shown() -> AbstractContextManager[None]:
    """Each once, and on stderr, since scripts read the paths on stdout."""
    return shown_by(functools.cache(lambda message: print(printable(message), file=sys.stderr)))


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def train(
    job: JobFile,
    overrides: Overrides = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start at step 0, in a numbered sibling of the output.")
    ] = False,
) -> None:
    """Run a job, or carry it on from its last checkpoint."""
    gc.set_threshold(50_000)  # at Python's 700, collecting takes a fifth of the imports before the first step
    settings = orchestrator.Job.load(job, overrides or ())
    if orchestrator.train(settings, fresh=fresh).summary["status"] != "finished":
        raise typer.Exit(1)


@app.command()
def doctor(
    job: OptionalJobFile = None,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=1, max=86400, help="The time limit of the checks.")] = 55,
    as_json: AsJson = False,
) -> None:
    """Check this machine, or every node of the cluster in RAY_ADDRESS, with a tiny real step down each fast path."""
    from orchestrator.doctor.runner import examine

    raise typer.Exit(examine(job, overrides or (), seconds, as_json))


@app.command()
def inspect(
    data: Annotated[str, typer.Argument(help="Anything that data.path takes, or a job file.")],
    overrides: Overrides = None,
    listed: Annotated[bool, typer.Option("--list", help="Read every image; print a JSON object for each.")] = False,
    preview: Annotated[Path | None, typer.Option(help="Write the pixels that training would see here.")] = None,
    captions_to: Annotated[Path | None, typer.Option(help="Write the captions that the stages make here.")] = None,
) -> None:
    """Show what is in a data set, as training would read it."""
    from orchestrator.api.inspection import Inspection, config_for

    inspection = Inspection(config_for(data, overrides or ()), listed, preview, captions_to=captions_to)
    with shown_by(lambda text: print(printable(text), file=sys.stderr)):
        for row in inspection:
            if listed:
                print(json.dumps(row))
        for line in inspection.captions_report() if listed else ():
            log.info(line)
    if not listed:
        print("\n".join(map(printable, inspection.report())))
        if not inspection.totals.usable:
            raise JobError("No sample can be used. Mend the errors listed above.")


@app.command()
def cache(
    job: JobFile,
    overrides: Overrides = None,
    show: Annotated[bool, typer.Option("--show", help="Only show what the cache holds.")] = False,
    prune: Annotated[bool, typer.Option("--prune", help=_PRUNE)] = False,
) -> None:
    """Fill a job's cache without training. Training fills it too, so this is never required."""
    settings = orchestrator.Job.load(job, overrides or ())
    from orchestrator.api import caching

    if show or prune:
        print("\n".join(map(printable, (caching.prune if prune else caching.show)(settings))))
    else:
        caching.fill(settings)


@app.command()
def plan(
    job: JobFile,
    overrides: Overrides = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GB", help="The card's memory. Default: this machine's GPU's, or 24.")
    ] = None,
    host_memory: Annotated[float | None, typer.Option(metavar="GB", help="The most that may be offloaded.")] = None,
    as_json: AsJson = False,
) -> None:
    """Predict a job's memory from its model's configs, and find the fastest settings that fit a GPU."""
    with _messages_shown():
        found = orchestrator.plan(orchestrator.Job.load(job, overrides or ()), gpu_memory, host_memory)
    print(json.dumps(found.to_dict()) if as_json else found)


@app.command()
def tune(
    job: JobFile,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How long to time the stages for.")] = 15,
    gpu_price: Annotated[float | None, typer.Option(help="Of a GPU for an hour, to forecast the cost.")] = None,
    cpu_price: Annotated[float | None, typer.Option(help="Of a CPU for an hour.")] = None,
    link_gbps: Annotated[float | None, typer.Option(help="Gbit/s between GPUs. Default: measured, or 100.")] = None,
    as_json: AsJson = False,
) -> None:
    """Measure a job's stages, recommend the CPU:GPU ratio, and forecast its time on 1 to 64 GPUs."""
    settings = orchestrator.Job.load(job, overrides or ())
    tuning = orchestrator.tune(
        settings, seconds=seconds, gpu_price=gpu_price, cpu_price=cpu_price, link_gbps=link_gbps, quiet=as_json
    )
    print(json.dumps(tuning.to_dict()) if as_json else f"\n{tuning}")


@app.command()
def report(
    run: RunPath,
    to: Annotated[str | None, typer.Option(help="Another file. Default: report.html in the run folder.")] = None,
) -> None:
    """Write a run's report, also while it trains."""
    with _messages_shown():
        print(printable(orchestrator.Run(run).report(to)))


@app.command()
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
    with _messages_shown():
        paths = orchestrator.Run(run).sample(
            to, prompt or (), count=count, steps=steps, guidance=guidance, seed=seed, step=step, controls=control or ()
        )
    for path in paths:
        print(printable(str(path)))


@app.command()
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
    with _messages_shown():
        print(printable(str(orchestrator.Run(run).export(to, format, step=step, ema=ema, dtype=dtype))))


def main() -> None:
    try:
        with explaining_full_disk():
            app(prog_name="orchestrator")
    except (JobError, RunError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, JobError) else 1)
