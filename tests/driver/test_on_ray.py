"""Whole runs on one shared Ray."""

import json
import os
import re
import shutil
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import ray

import orchestrator
from orchestrator import JobError
from orchestrator.cluster.connection import embedded
from orchestrator.cluster.sizing import ScalingPlan
from orchestrator.driver import prepare
from orchestrator.loading.local import local_stream
from orchestrator.runfolder import Checkpoints
from orchestrator.schedule import Cursor
from testing.clusters import free_port
from testing.helpers import (
    ROOT,
    assert_within_rounding,
    column,
    encoded,
    job_for,
    open_here,
    picture,
    write,
    write_folder,
)
from testing.in_process import train_here
from testing.scraping import PREFIX, scraping

pytestmark = [pytest.mark.on_ray, pytest.mark.usefixtures("cluster")]
VARIED = ("data.crop=random", "data.flip=true", "validation.holdout=3", "train.warmup_steps=3", "train.steps=8")


@pytest.fixture(scope="module")
def cluster():
    """Yields the port of its metrics."""
    asked = {"ORCHESTRATOR_METRICS_PORT": str(port := free_port()), "RAY_metrics_report_interval_ms": "4000"}
    with mock.patch.dict(os.environ, asked), embedded(num_cpus=2, num_gpus=0):
        yield port


@pytest.fixture(scope="module")
def two_workers(cluster, sd, tmp_path_factory):
    """A LoRA's first 8 steps, of five micro-batches each, on two workers and on one in this process."""
    folder = tmp_path_factory.mktemp("two-workers")
    data = write_folder(folder / "data", 23)
    write(data / "cut.jpg", encoded(picture(0, (256, 256)), "JPEG")[:1500])
    validation = ("validation.every=8", "validation.prompts=[a, b, c]", "validation.inference_steps=2")
    job = job_for(sd, data, folder / "two", *VARIED, *validation, "train.batch_size=10")
    with scraping(cluster, str(folder / "two")) as scrapes:
        with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
            two = orchestrator.train(job.replace({"resources.workers": 2}))
        one = train_here(job.replace({"output": str(folder / "one"), "cache.path": str(folder / "cache")}))
    return SimpleNamespace(job=job, one=one, two=two, out=out.getvalue(), err=err.getvalue(), scrapes=scrapes.result())


def test_one_and_two_workers_train_the_same_lora(two_workers):
    one, two = two_workers.one, two_workers.two
    assert (set(column(one, "workers")), set(column(two, "workers"))) == ({1}, {2})
    assert max(column(one, "epoch")) > 2
    assert_within_rounding(two, one)
    assert [line["id"] for line in two.skipped] == ["cut.jpg"]


def test_no_second_is_counted_twice(two_workers):
    for run in (two_workers.one, two_workers.two):
        seconds = run.summary["seconds"]
        assert sum(seconds.values()) == pytest.approx(run.summary["wall_seconds"], rel=0.01)
        stepping = sum(seconds[phase] for phase in ("data_wait", "encode", "compute", "sync", "other"))
        assert stepping >= 0.99 * sum(column(run, "seconds")) / run.summary["workers"]
        assert min(seconds[phase] for phase in ("startup", "encode", "compute", "checkpoint", "validation")) > 0


def test_rays_output_goes_to_the_log_and_not_the_terminal(two_workers):
    assert "step 8/8" in two_workers.out and "pid=" not in two_workers.out + two_workers.err
    assert "pid=" in Path(two_workers.two.path, "logs/ray.log").read_text()


def test_a_workers_message_reaches_the_terminal_once(two_workers):
    assert two_workers.out.count("Skipped cut.jpg") == 1


def test_prometheus_gets_the_numbers_of_the_run(two_workers):
    run, summary = two_workers.two, two_workers.two.summary
    scrapes = [{name.removeprefix(PREFIX): one[2] for name, one in series.items()} for series in two_workers.scrapes]
    assert [one for one in scrapes if one["running"] and one.get("workers") == 2 and one.get("decoder_actors")]
    last = scrapes[-1]
    assert 0 < time.time() - last.pop("last_step_timestamp_seconds") < 3600
    assert 0 < last.pop("data_wait_seconds_total") < last["step_seconds_total"]
    expected = {name: column(run, name)[-1] for name in ("loss", "validation_loss", "learning_rate")}
    expected |= {"step": summary["steps"], "progress_ratio": 1, "restarts": summary["restarts"]}
    expected |= {"skipped_samples": summary["skipped"], "samples_total": summary["samples"]}
    expected |= {"step_seconds_total": sum(column(run, "seconds"))}
    ended = ("running", "workers", "decoder_actors", "encoder_actors", "samples_per_second")
    assert last == pytest.approx(expected | dict.fromkeys(ended, 0), rel=1e-4)


def test_the_dashboard_asks_for_what_is_scraped(two_workers):
    dashboard, series = json.loads((ROOT / "jobs/grafana-dashboard.json").read_text()), two_workers.scrapes[-1]
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    queries = [f"{target['expr']} {target['legendFormat']}" for target in targets]
    queries += [one["query"] for one in dashboard["templating"]["list"] if one["type"] == "query"]
    for query in queries:
        names = re.findall(r"\bray_\w+", query)
        labels = set(re.findall(r"(?:[{,] ?|(?:by|on) \()(\w+)", query))
        assert names and labels, query
        for name in names:
            kind, scraped, _ = series[name]
            assert labels <= scraped.keys() and kind == ("counter" if f"rate({name}" in query else "gauge"), query
    assert set(re.findall(r"\bray_\w+", " ".join(queries))) == series.keys()


def test_one_worker_carries_on_from_two(two_workers, tmp_path):
    job = two_workers.job.replace({"train.steps": 12})
    run = train_here(job.replace({"output": str(shutil.copytree(job.output, tmp_path / "run"))}))
    assert column(run, "workers") == [2] * 9 + [1] * 4
    assert_within_rounding(run, train_here(job.replace({"output": str(tmp_path / "reference")})))


def test_resources_that_can_never_come_are_refused_before_anything_is_written(ddpm, photos, tmp_path):
    with pytest.raises(JobError, match="at most 0 GPUs and 2 CPUs"):
        orchestrator.train(job_for(ddpm, photos, tmp_path / "run", "resources.gpus_per_worker=1"))
    assert not list(tmp_path.iterdir())


def test_an_error_found_in_the_stream_reaches_the_caller_plainly(ddpm, tmp_path):
    write(tmp_path / "data/a.png", "not a picture")
    with pytest.raises(JobError, match=r"^No sample in the data can be used \(a.png: not an image\)"):
        orchestrator.train(job_for(ddpm, tmp_path / "data", tmp_path / "run"), quiet=True)
    assert orchestrator.Run(tmp_path / "run").summary["status"] == "failed"


def test_the_stream_stays_a_bounded_way_ahead_and_in_order(ddpm, photos, tmp_path):
    job = job_for(ddpm, photos, tmp_path / "run", "train.steps=100000", "data.flip=true")
    config = prepare.prepare(job, prepare.output_of(job, False)).stream
    (iterator,) = open_here(config, Cursor(), ScalingPlan(1, 0, 2, 0.5))
    micro_steps = iter(iterator.reader())
    for _, got, expected in zip(range(200), micro_steps, local_stream(config, Cursor()), strict=False):
        assert (got.step, got.position, got.closes) == (expected.step, expected.position, expected.closes)
        if got.batch:
            assert got.batch.arrays["image"].dtype == "uint8"
            assert got.batch.arrays["image"].flags.owndata == (None in got.batch.ids)  # only padding costs a copy
            assert (got.batch.arrays["image"] == expected.batch.arrays["image"]).all()

    def groups_read():
        return ray.get(iterator.actors.coordinator.__ray_call__.remote(lambda self: self._groups._read))

    time.sleep(2)
    read = groups_read()
    time.sleep(1)
    assert read == groups_read() < 200 + 10
    iterator.close()


def test_an_error_on_two_workers_lets_a_slow_checkpoint_finish(ddpm, tmp_path):
    data = write_folder(tmp_path / "data", 12)
    for number in range(12):
        write(data / f"bad{number}.png", "no")

    class SlowDisk(Checkpoints):
        def write(self, *arguments):
            time.sleep(3)  # longer than Ray Train takes to notice a failed worker
            super().write(*arguments)

    job = job_for(ddpm, data, tmp_path / "run", "resources.workers=2")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(JobError, match=r"data.max_skipped"):
        patch.setattr("orchestrator.runfolder.folder.Checkpoints", SlowDisk)
        orchestrator.train(job, quiet=True)
    assert (tmp_path / "run/checkpoints/step-00000001/manifest.json").exists()
