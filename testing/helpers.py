"""Pictures, jobs, and ways to look at data and runs."""

import functools
import hashlib
import http.server
import io
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from orchestrator import Job
from orchestrator.runfolder import RunFolder
from orchestrator.schedule import Cursor
from orchestrator.storage import Location

ROOT = Path(__file__).parent.parent
SHAPES = [(48, 48), (72, 40), (40, 72)]


def real_images(name):
    """A folder of real pictures, from the folder that ORCHESTRATOR_TEST_IMAGES names."""
    folder = Path(os.environ.get("ORCHESTRATOR_TEST_IMAGES", "/nonexistent"), name)
    if not folder.is_dir():
        pytest.skip(f"ORCHESTRATOR_TEST_IMAGES has no {name}")
    return folder


def picture(seed, size=(48, 48)):
    """Smooth, and different for each seed."""
    corners = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content = encoded(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_folder(folder, count):
    for number in range(count):
        write(folder / f"{number:03d}.png", picture(number, SHAPES[number % 3]))
        write(folder / f"{number:03d}.txt", f"picture {number}")
    return folder


def job_for(model, data, output, *overrides):
    settings = {
        "model": {"path": str(model)},
        "data": {"path": data if isinstance(data, list) else str(data)},
        "train": {"steps": 6, "batch_size": 4, "micro_batch_size": 2, "learning_rate": 1e-3, "log_samples": True},
        "output": str(output),
    }
    return Job.from_dict(settings, overrides)


def weights_of(run):
    """The trained weights in the run's newest checkpoint, as one vector."""
    import torch
    from safetensors.torch import load

    folder = RunFolder(Location.parse(run.path)).checkpoints
    tensors = load((folder.location(folder.steps()[-1]) / "weights.safetensors").read())
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)]).double()


def starting_weights(run):
    import torch

    from orchestrator.models import catalog, trainable
    from orchestrator.seeding import seed_for

    job = run.job
    denoiser = trainable.load(
        catalog.identify(job.model), job.model, torch.float32, seed_for(job.train.seed, "weights")
    )
    parameters = trainable.trainable_parameters(denoiser)
    return torch.cat([parameters[name].detach().flatten() for name in sorted(parameters)]).double()


def column(run, name):
    return [line[name] for line in run.metrics if name in line]


def assert_within_rounding(run, reference):
    """The same samples, each gradient norm to 0.1%, and weights to 0.1% of the distance that they were trained."""
    assert column(run, "step") == column(reference, "step")
    assert column(run, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=1e-3)
    travelled = (weights_of(reference) - starting_weights(reference)).norm()
    assert travelled > 0
    assert (weights_of(run) - weights_of(reference)).norm() <= 1e-3 * travelled
    assert column(run, "samples") == column(reference, "samples")
    assert column(run, "learning_rate") == column(reference, "learning_rate")
    assert column(run, "validation_loss") == pytest.approx(column(reference, "validation_loss"), rel=1e-3)


def command(*arguments, python=sys.executable, timeout=300, **options):
    """The command in a process of its own."""
    return subprocess.run(
        [python, "-m", "orchestrator", *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 180
    while not condition():
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.2)


def command_here(*arguments):
    """The command in this process. Returns its exit status."""
    from orchestrator import cli

    with mock.patch.object(sys, "argv", ["orchestrator", *map(str, arguments)]), pytest.raises(SystemExit) as ended:
        cli.main()
    return ended.value.code or 0


@contextmanager
def counting(owner, name):
    """Count the calls of a method, which still runs."""
    original = getattr(owner, name)
    with mock.patch.object(owner, name, autospec=True, side_effect=original) as calls:
        yield calls


def inspected(data, *overrides, preview=None):
    """The rows of `inspect --list`, by id."""
    from orchestrator.api.inspection import Inspection, config_for

    stream = config_for(str(data), ["data.resolution=32", "data.outage_seconds=0.5", *overrides])
    rows = list(Inspection(stream, in_full=True, preview=preview))
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


def captions(data, *overrides):
    return {name: row["caption"] for name, row in inspected(data, *overrides).items() if not row["skipped"]}


def report(data, *overrides):
    from orchestrator.api.inspection import Inspection, config_for

    inspection = Inspection(config_for(str(data), overrides))
    list(inspection)
    return "\n".join(inspection.report())


def epoch_of(path: str, *overrides: str) -> list[tuple[str, str]]:
    """The caption and a digest of the pixels of each sample, in training order."""
    from orchestrator.api.inspection import config_for
    from orchestrator.loading.local import local_stream

    config = config_for(path, ["data.resolution=64", "data.crop=random", "data.flip=true", *overrides])
    config = replace(config, settings=replace(config.settings, epochs=1))
    return [
        (caption, hashlib.sha256(pixels.tobytes()).hexdigest())
        for micro_step in local_stream(config, Cursor())
        if micro_step.batch
        for name, caption, pixels in zip(
            micro_step.batch.ids, micro_step.batch.captions, micro_step.batch.arrays["image"], strict=True
        )
        if name
    ]


def difference(one, other):
    """The mean difference of two pictures, in levels."""
    return np.abs(np.asarray(one, float) - np.asarray(other, float)).mean()


@contextmanager
def web_server(folder):
    """Serves a folder and ignores ranges. `failures` maps a path to the statuses to answer with first."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            server.seen.append(self.path)
            if pending := server.failures.get(self.path.partition("?")[0]):
                return self.send_error(pending.pop())
            with suppress(ConnectionError):
                return super().do_GET()

        def log_message(self, *_):
            pass

    folder.mkdir(exist_ok=True)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
    server.socket.listen(128)
    server.url, server.folder, server.seen, server.failures = f"http://127.0.0.1:{server.server_port}", folder, [], {}
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        yield server
        server.shutdown()


def open_here(config, cursor, plan, emit=lambda event: None):
    """A stream on Ray, with its own actors on this node."""
    from orchestrator.cluster.capacity import this_node
    from orchestrator.stream.graph import open_stream

    return open_stream(config, cursor, plan, this_node(), emit)
