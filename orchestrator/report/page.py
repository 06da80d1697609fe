"""report.html: one file, with nothing to fetch."""

import shlex
import time
from collections.abc import Sequence

import yaml

from orchestrator.job import Job
from orchestrator.logs import shown_by
from orchestrator.report import charts, curves, refresh
from orchestrator.report.gallery import gallery
from orchestrator.report.samples import Samples
from orchestrator.report.templates import render
from orchestrator.runfolder import JsonObject, RunFolder, recovery
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.metric_names import NOISE_BANDS, added, latest
from orchestrator.runfolder.stored import Summary

SKIPS_SHOWN = 200
VERDICTS = {
    "model": "The model sets the pace",
    "cpus": "Too few CPUs for the data",
    "model_stage": "A model stage has too few actors",
    "cache": "The cache's storage is too slow",
    "callbacks": "Your callbacks hold the run up",
    "storage": "Storage is too slow",
    "index": "Indexing holds the run up",
    "copy": "Copying to the device is too slow",
    "encoders": "The frozen encoders hold the run up",
    "pool": "The encoder pool is too small",
    "exchange": "The gradient exchange is too slow",
    "uneven": "Workers get unequal work",
    "slower_rank": "One worker is slower than the rest",
    "checkpoint": "Checkpoints hold the run up",
    "launch": "Kernel launches hold the GPU up",
    "unknown": "No step has been timed",
}
PARTS = {
    "compute": ("compute", "#2f9e6e"),
    "data_wait": ("waiting for data", "#d9480f"),
    "copy": ("copy", "#f59f00"),
    "encode": ("encoders", "#7048e8"),
    "launch": ("launch overhead", "#c2255c"),
    "exchange": ("gradient exchange", "#1c7ed6"),
    "slower_rank": ("waiting for a slower rank", "#74c0fc"),
    "checkpoint": ("checkpoints", "#8d6e63"),
    "validation": ("validation", "#e599f7"),
    "startup": ("start-up", "#868e96"),
    "other": ("other", "#ced4da"),
}
_ADDED_CHARTS = 12
_SILENT_SECONDS = 600


def page(folder: RunFolder, is_alive: bool = False, began: float | None = None, is_copy: bool = False) -> str:
    """Of a run in any state. Its driver knows that it `is_alive`, even when it has made no step for long.

    The time since the work on this page `began` tells it when to expect the next. Nothing rewrites a copy.
    """
    began, damage = began or time.monotonic(), list[str]()
    with shown_by(damage.append):
        summary, lines = folder.read_summary() or folder.read_live(Summary) or {}, read_lines(folder.metrics)
        steps, job, skipped = [line for line in lines if line["step"]], folder.read_job(), read_lines(folder.skipped)
    status = "running" if is_alive else summary.get("status", "unknown" if steps else "starting")
    silence = 0 if is_alive else time.time() - summary.get("time", time.time())
    status = "silent" if silence > _SILENT_SECONDS else status
    if status == "finished" and len(steps) < summary["steps"]:
        damage.append(f"{folder.metrics} has only {len(steps):,} of the {summary['steps']:,} steps.")

    best, last = _best(folder, curves.held_out(lines)), latest(lines)
    figures = {"held-out": charts.held_out(lines, best["step"], best["loss"])} if best else {}
    if steps:
        figures |= {"loss": charts.loss(steps), "throughput": charts.throughput(steps), "sizes": charts.sizes(steps)}
    if last.keys() & NOISE_BANDS.keys():
        figures["noise"] = charts.noise_bands(lines)
    wanted = [best["step"]] if best else []
    samples = Samples(folder, job, wanted)
    to_come = 0 if status == "finished" else _validations_after(samples.steps, job)
    values = {
        "gallery": gallery({0: samples}, folder.report, wanted=wanted, steps_to_come=to_come),
        "charts": {name: charts.as_address(figure) for name, figure in figures.items()},
        "added": [
            {
                "name": name,
                "value": value,
                "chart": at < _ADDED_CHARTS and charts.as_address(charts.series(lines, name)),
            }
            for at, (name, value) in enumerate(added(last).items())
        ],
    }
    pause = 0 if is_copy else refresh.pause_after(time.monotonic() - began)
    return render(
        "page",
        name=folder.location.name,
        run=shlex.quote(str(folder)),
        status=status,
        silence=silence,
        live=status in ("running", "starting")
        and {"written": time.time(), "reload": pause / 2, "patience": _SILENT_SECONDS - silence + 2 * pause},
        summary=summary,
        charted=steps[-1]["step"] if steps else 0,
        is_local=folder.location.is_local,
        verdict=VERDICTS.get(
            summary.get("diagnosis", {}).get("cause"), "There is no diagnosis" if steps else VERDICTS["unknown"]
        ),
        warnings=list(dict.fromkeys([*summary.get("warnings", ()), *damage])),
        job=job,
        settings=yaml.safe_dump(stored_settings(job), sort_keys=False, allow_unicode=True).splitlines(),
        best=best,
        parts=PARTS,
        shares=_shares(summary.get("ranks", ())),
        buckets=sorted(summary.get("buckets", {}).items(), key=lambda bucket: _aspect(bucket[0])),
        skipped=skipped[:SKIPS_SHOWN],
        more_skipped=max(0, len(skipped) - SKIPS_SHOWN),
        **values,
    )


def _best(folder: RunFolder, losses: dict[int, float]) -> JsonObject | None:
    """The step with the lowest held-out loss, and the best of those whose weights are kept."""
    if not losses:
        return None
    step = min(losses, key=losses.__getitem__)
    kept = min(filter(losses.__contains__, recovery.saved_steps(folder)), key=losses.__getitem__, default=None)
    is_snapshot = kept in folder.snapshots.steps()
    return {"step": step, "loss": losses[step], "kept": kept, "is_snapshot": is_snapshot, "losses": losses}


def _validations_after(steps: Sequence[int], job: Job) -> int:
    if not (steps and job.train.steps and job.validation.every):
        return 0
    return max(0, -(-(job.train.steps - steps[-1]) // job.validation.every))


def _shares(ranks: Sequence[JsonObject]) -> dict[int, dict[str, float]]:
    """Of each rank's time."""
    if not any(rank["images"] for rank in ranks):
        return {}
    return {
        rank["rank"]: {part: rank["seconds"].get(part, 0) / max(1e-9, sum(rank["seconds"].values())) for part in PARTS}
        for rank in ranks
    }


def _aspect(bucket: str) -> tuple[list[int], float, int]:
    width, height, *frames = map(int, bucket.split("x"))
    return frames, width / height, width
