"""report.html: one file, with no script and nothing to fetch."""

import base64
import io
import time

import yaml
from markupsafe import Markup

from orchestrator.logs import log, shown_by
from orchestrator.report import charts
from orchestrator.report.templates import render
from orchestrator.runfolder import JsonObject, RunFolder
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.journal import read_lines
from orchestrator.runfolder.metric_names import NOISE_BANDS, added, latest
from orchestrator.runfolder.stored import Damaged, Summary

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
_GRIDS_SHOWN = 6
_ADDED_CHARTS = 12
_GRID_PIXELS = 1600
_SILENT_SECONDS = 600


def page(folder: RunFolder) -> str:
    """Of a run in any state."""
    damage = list[str]()
    with shown_by(damage.append):
        summary, lines = folder.read_summary() or folder.read_live(Summary) or {}, read_lines(folder.metrics)
        steps, job, skipped = [line for line in lines if line["step"]], folder.read_job(), read_lines(folder.skipped)
        grids = _grids(folder)
    if summary.get("status") == "finished" and len(steps) < summary["steps"]:
        damage.append(f"{folder.metrics} has only {len(steps):,} of the {summary['steps']:,} steps.")
    figures = {}
    if any(rank["images"] for rank in summary.get("ranks", ())):
        figures["breakdown"] = charts.breakdown(summary["ranks"])
    if steps:
        figures |= {"loss": charts.loss({"": lines}), "throughput": charts.throughput({"measured": steps})}
        figures["sizes"] = charts.sizes(steps)
    last = latest(lines)
    if last.keys() & NOISE_BANDS.keys():
        figures["noise"] = charts.noise_bands(lines)
    if summary.get("buckets"):
        figures["buckets"] = charts.buckets(summary["buckets"])
    status, silence = (
        summary.get("status", "unknown" if steps else "starting"),
        time.time() - summary.get("time", time.time()),
    )
    return render(
        "page",
        name=folder.location.name,
        status="silent" if silence > _SILENT_SECONDS else status,
        silence=silence,
        summary=summary,
        verdict=VERDICTS.get(
            summary.get("diagnosis", {}).get("cause"), "There is no diagnosis" if steps else VERDICTS["unknown"]
        ),
        warnings=list(dict.fromkeys([*summary.get("warnings", ()), *damage])),
        job=job,
        settings=yaml.safe_dump(stored_settings(job), sort_keys=False, allow_unicode=True).splitlines(),
        held_out=[line["validation_loss"] for line in lines if line.get("validation_loss") is not None],
        charts={name: charts.as_address(figure) for name, figure in figures.items()},
        added=[
            {
                "name": name,
                "value": value,
                "chart": at < _ADDED_CHARTS and charts.as_address(charts.series(lines, name)),
            }
            for at, (name, value) in enumerate(added(last).items())
        ],
        parts={name: title for name, (title, _) in charts.PARTS.items()},
        grids=grids,
        skipped=skipped[:SKIPS_SHOWN],
        more_skipped=max(0, len(skipped) - SKIPS_SHOWN),
    )


def _grids(folder: RunFolder) -> list[JsonObject]:
    """The first, the last, and a few between."""
    steps, grids = folder.grid_steps(), []
    for step in sorted({steps[n * (len(steps) - 1) // (_GRIDS_SHOWN - 1)] for n in range(_GRIDS_SHOWN) if steps}):
        try:
            image = folder.read_grid(step).convert("RGB")
        except Damaged as error:
            log.warning(f"{error} It is left out of the report.")
            continue
        image.thumbnail((_GRID_PIXELS, _GRID_PIXELS))
        kind, file = "png" if image.width * image.height < 1 << 17 else "jpeg", io.BytesIO()
        image.save(file, kind, quality=88)
        address = Markup(f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")
        grids.append({"step": step, "address": address, "width": image.width * max(1, 64 // image.height)})
    return grids
