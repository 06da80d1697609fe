"""The commands that check a machine, the data or a job before a run."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

import orchestrator
from orchestrator.cli.arguments import AsJson, JobFile, OptionalJobFile, Overrides, messages_shown
from orchestrator.errors import JobError
from orchestrator.logs import log, shown_by
from orchestrator.text import printable

_PRUNE = "Delete other encoders' entries, then the oldest beyond cache.max_gb."


def doctor(
    job: OptionalJobFile = None,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(min=1, max=86400, help="The time limit of the checks.")] = 55,
    as_json: AsJson = False,
) -> None:
    """Check this machine, or every node of the cluster in RAY_ADDRESS, with a tiny real step down each fast path."""
    from orchestrator.doctor.runner import examine

    raise typer.Exit(examine(job, overrides or (), seconds, as_json))


def inspect(
    data: Annotated[str, typer.Argument(help="Anything that data.path takes, or a job file.")],
    overrides: Overrides = None,
    listed: Annotated[bool, typer.Option("--list", help="Read every image; print a JSON object for each.")] = False,
    preview: Annotated[Path | None, typer.Option(help="Write the pixels that training would see here.")] = None,
    captions_to: Annotated[Path | None, typer.Option(help="Write the captions that the stages make here.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show what is in a data set, as training would read it."""
    from orchestrator.api.inspection import Inspection, config_for

    inspection = Inspection(config_for(data, overrides or ()), listed, preview, captions_to=captions_to, isolates=True)
    with shown_by(lambda text: print(printable(text), file=sys.stderr)):
        rows = []
        for row in inspection:
            if listed and as_json:
                rows.append(row)
            elif listed:
                print(json.dumps(row))
        for line in inspection.captions_report() if listed or as_json else ():
            log.info(line)
    if as_json:
        print(json.dumps(inspection.to_dict() | ({"samples": rows} if listed else {})))
    elif not listed:
        print("\n".join(map(printable, inspection.report())))
    if not (listed or inspection.totals.usable):
        raise JobError("No sample can be used. Mend the errors listed above.")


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
    with messages_shown():
        found = orchestrator.plan(orchestrator.Job.load(job, overrides or ()), gpu_memory, host_memory)
    print(json.dumps(found.to_dict()) if as_json else found)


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


COMMANDS = [doctor, inspect, cache, plan, tune]
