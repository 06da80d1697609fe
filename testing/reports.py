"""Run folders of any length, written without training, and a browser for their pages."""

import json
import math
import os
import shutil
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
import pytest

from orchestrator import Job
from orchestrator.runfolder import RunFolder, pictures
from orchestrator.runfolder.sweep import SweepFolder, SweepRecord, Trial
from orchestrator.storage import Location
from testing.helpers import write

LAPTOP, PHONE = 1366, 360
MARKUP = "</p><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script> & $x^$ 狐"


@contextmanager
def chromium():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    offline = ("--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND")
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", *offline):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        yield chrome


def set_width(browser, width):
    """A phone has a touch screen, and obeys the page's viewport."""
    metrics = {"width": width, "height": 768, "deviceScaleFactor": 1, "mobile": width == PHONE}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width == PHONE})


def texts(browser, selector):
    """Of the elements that are displayed."""
    script = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.innerText)"
    )
    return browser.execute_script(script, selector)


def assert_sound(browser, width):
    """It fits, its pictures load, its charts' 10-point text has 11 pixels, and it asked for nothing and ran no other
    script."""
    set_width(browser, width)
    found = browser.execute_script(
        """return {
            width: document.documentElement.scrollWidth,
            broken: [...document.images].filter(one => !one.src.startsWith('data:') || !one.naturalWidth).length,
            chart: Math.min(...[...document.querySelectorAll('.chart, svg')].map(one => one.clientWidth)),
            requests: performance.getEntriesByType('resource').length,
            scripts: document.scripts.length,
        }"""
    )
    from orchestrator.report.charts import INCHES

    assert found.pop("width") <= width and 10 / 72 * found.pop("chart") / INCHES[0] >= 10.5
    assert found == {"broken": 0, "requests": 0, "scripts": 1}
    assert browser.get_log("browser") == [] and browser.title != "run"


def write_run(path, steps, every, prompts=(), picture=None, lowest=0.5, level=0.1, settings=None, summary=None):
    """Its held-out loss is `level`, and lowest after that share of the steps.

    `picture(step, number)` gives a file to link to. A prompt may be a mapping of `Picture`'s fields.
    """
    folder = RunFolder(Location.parse(path))
    job = {"model": {"path": "some/model"}, "data": {"path": "/data", "resolution": 64}, "output": str(path)}
    job |= {"train": {"steps": steps}, "validation": {"holdout": 8, "every": every, "images": 1, "guidance_scale": 5}}
    folder.write_job(Job.from_dict(job).replace(settings or {}))
    write(path / ".orchestrator-run", '{"format_version": 1}')
    noise, lines = np.random.default_rng(steps).normal(0, level / 20, steps + 1).tolist(), []
    timings = '"images": 8, "seconds": 0.25, "data_wait_seconds": 0.01, "workers": 2, "actors": 4'
    for step in range(steps + 1):
        loss = level * (1 + (step / steps - lowest) ** 2)
        line = f', "loss": {loss + noise[step]}, {timings}' if step else ""
        if step % every == 0:
            line += f', "validation_loss": {loss}, {json.dumps(MARKUP)}: {math.sqrt(step / steps) / level}'
        lines.append(f'{{"step": {step}{line}}}\n')
    write(path / "metrics.jsonl", "".join(lines))
    seconds = {"compute": 80, "data_wait": 4, "exchange": 9, "validation": 7}
    rank = {"images": 8, "seconds": seconds, "gpu_utilisation": 0.9, "gpu_memory_peak": 2e10, "gpu_memory_total": 8e10}
    stored = {"status": "finished", "steps": steps, "skipped": 0, "filtered": 0, "restarts": 0, "workers": 2}
    stored |= {"actors": 4, "samples_per_second": 32, "wall_seconds": steps / 4, "bottleneck": "compute", "stages": {}}
    stored |= {"advice": "More CPUs would not help.", "diagnosis": {"cause": "model"}, "warnings": [MARKUP]}
    stored |= {"ranks": [rank | {"rank": 0}, rank | {"rank": 1}], "buckets": {"1024x1024": 900, "832x1216": 300}}
    stored |= summary or {}
    write(path / ("live.json" if stored["status"] == "running" else "summary.json"), json.dumps(stored))
    write(path / "skipped.jsonl", json.dumps({"id": MARKUP, "reason": MARKUP}) + "\n")
    for step in range(0, steps + 1, every) if prompts else ():
        write_pictures(path, step, prompts, picture)
    return folder


def write_pictures(path, step, prompts, picture):
    place, index = path / "samples" / f"step-{step:08d}", []
    place.mkdir(parents=True)
    for number, prompt in enumerate(prompts):
        usual = asdict(pictures.Picture(f"{number:03d}.png", "", None, number, 1024, 1024, 1, 25, 5))
        index.append(usual | (prompt if isinstance(prompt, dict) else {"prompt": prompt}))
        os.link(picture(step, number), place / usual["file"])
    write(place / pictures.INDEX, json.dumps({"pictures": index}))


def write_sweep(path, statuses, best, **record):
    """Trial N has the learning rate (N + 1) / 10,000."""
    trials = [
        Trial(
            name=f"trial-{number:03d}",
            overrides=[f"train.learning_rate={(number + 1) / 10_000}"],
            run=f"/before/it/moved/trial-{number:03d}",
            status=status,
            error=MARKUP if status == "failed" else None,
        )
        for number, status in enumerate(statuses)
    ]
    SweepFolder(Location.parse(path)).write(SweepRecord(trials=trials, best=trials[best].run, **record))
    return trials
