"""tests/driver/test_on_ray.py checks the metrics and the dashboard against a real scrape."""

import os
import socket
import threading

import pytest
from ray.util import metrics

from orchestrator import JobError
from orchestrator.cluster.metrics_port import VARIABLE, metrics_port
from orchestrator.runfolder import RunFolder
from orchestrator.storage import Location
from orchestrator.telemetry import prometheus
from orchestrator.telemetry.progress import Progress
from orchestrator.telemetry.summary import RunStats


@pytest.mark.parametrize(
    ("output", "label"),
    [
        ("/runs/fox-2.1", "/runs/fox-2.1"),
        ('/runs/ü"} or\n\\', "/runs/%C3%BC%22%7D%20or%0A%5C"),
        (os.fsdecode(b"/runs/\xff"), "/runs/%FF"),
    ],
)
def test_any_output_makes_a_label_that_ray_takes(output, label):
    assert prometheus.run_label(RunFolder(Location.parse(output))) == label
    metrics.Gauge("any", tag_keys=("run",)).set(1, {"run": label})


def test_a_label_has_no_credential():
    label = prometheus.run_label(RunFolder(Location("s3", "name:hunter2@bucket/fox", "region=eu&token=hunter3")))
    assert "bucket/fox" in label and "hunter" not in label


def test_values_outlast_a_restart_and_a_failed_run_does_not_look_alive(tmp_path, monkeypatch):
    values, published = {}, threading.Semaphore(0)

    def record(gauge, value, tags):
        values[name := gauge.info["name"].removeprefix("orchestrator_")] = value
        if name == list(prometheus.GAUGES)[-1]:
            published.release()

    monkeypatch.setattr(metrics.Gauge, "set", record)
    monkeypatch.setattr(prometheus, "_SECONDS_BETWEEN_UPDATES", 0.01)
    reports = iter([RunStats(steps=5, validation_loss=0.5, samples_per_second=8)])
    restarted = RunStats(steps=4, counts={"restarts": 1}, samples_per_second=8)
    run = prometheus.RunMetrics(RunFolder(Location.parse(str(tmp_path))), lambda: (next(reports, restarted), 2, (3, 1)))
    with pytest.raises(RuntimeError), run.published():
        run.step(Progress(5, 10, 0.4, 0.25, 16, 2.0, 0.5, False))
        run.step(Progress(6, 10, 0.5, None, 0, 2.0, 0.0, False))  # an empty step
        assert published.acquire(timeout=60) and published.acquire(timeout=60)
        alive = dict(values)
        raise RuntimeError
    kept = {"step": 4, "restarts": 1, "validation_loss": 0.5}
    busy = {"running": 1, "workers": 2, "decoder_actors": 3, "encoder_actors": 1, "samples_per_second": 8}
    assert alive.items() >= (kept | busy).items()
    assert values.items() >= (kept | dict.fromkeys(busy, 0) | {"loss": 0.25, "progress_ratio": 0.5}).items()


@pytest.mark.parametrize("text", ["yes", "0", "65536", "80.5"])
def test_what_is_no_port_is_refused(text, monkeypatch):
    monkeypatch.setenv(VARIABLE, text)
    with pytest.raises(JobError, match="a port from 1 to 65535"):
        metrics_port()


def test_a_port_is_refused_while_it_is_in_use(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv(VARIABLE, str(port := server.getsockname()[1]))
        with pytest.raises(JobError, match="already in use"):
            metrics_port()
    assert metrics_port() == port
