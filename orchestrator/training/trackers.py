"""TensorBoard, Weights & Biases and MLflow, through accelerate's trackers. None of them can hold up or end a run."""

import io
import json
import math
import queue
import re
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from orchestrator.errors import Outage
from orchestrator.job import Job
from orchestrator.job.files import flatten
from orchestrator.logs import log
from orchestrator.runfolder import RunFolder
from orchestrator.runfolder.folder import stored_settings
from orchestrator.runfolder.journal import Line
from orchestrator.runfolder.metric_names import EXPERT_LOSSES, NOISE_BANDS, TEXT_RATES, added
from orchestrator.runfolder.stored import Damaged, read_json
from orchestrator.text import redact

if TYPE_CHECKING:
    from accelerate.tracking import GeneralTracker

_EACH_STEP = ("loss", *EXPERT_LOSSES, "grad_norm", "learning_rate", *TEXT_RATES, "validation_loss")
_TIMES = ("data_wait", "encode", "compute", "sync")
_SECONDS_BETWEEN_TIMINGS = 5
_BACKLOG = 100_000
_CLOSING_SECONDS, _SAVING_SECONDS = 60, 5
_FAILURES_IN_A_ROW = 5

Act = Callable[["GeneralTracker"], None]


def _redact(setting: object) -> object:
    """A tracker is someone else's server, so no credential goes there, wherever in the job it stands."""
    if isinstance(setting, dict):
        return {key: _redact(value) for key, value in setting.items()}
    if isinstance(setting, list):
        return [_redact(value) for value in setting]
    return redact(setting) if isinstance(setting, str) else setting


def _for_mlflow(name: str) -> str:
    """Its names may become paths."""
    return name if name.startswith("time/") else re.sub(r"[^\w\-. ]|^\.", "_", name)


class Trackers:
    """Rank 0's. Each tracker has a thread and a queue of its own."""

    def __init__(self, job: Job, folder: RunFolder, step: int) -> None:
        """`step` is the one that the run carries on from."""
        self._job, self._folder, self._step = job, folder, step
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._lines: list[Line] = []
        self._timed_at = -math.inf
        self._queues: dict[threading.Thread, queue.Queue[Act | None]] = {}
        for name in dict.fromkeys(job.tracking.to):
            with suppress(ImportError):  # here, since two threads must not import at once; `_serve` tells of a failure
                import_module("accelerate.tracking")
                import_module("torch.utils.tensorboard" if name == "tensorboard" else name)
            acts: queue.Queue[Act | None] = queue.Queue()
            self._queues[threading.Thread(target=self._serve, args=(name, acts), daemon=True, name=name)] = acts
        for thread in self._queues:
            thread.start()

    def log(self, line: Line) -> None:
        """A line of the metrics. Its timings are averaged over some seconds."""
        names = (*_EACH_STEP, *NOISE_BANDS, *added(line))
        values = {name: line[name] for name in names if name in line and math.isfinite(line[name])}
        if "seconds" in line:
            self._lines.append(line)
        if self._lines and abs(self._lines[-1]["time"] - self._timed_at) >= _SECONDS_BETWEEN_TIMINGS:
            lines, self._lines, self._timed_at = self._lines, [], self._lines[-1]["time"]
            seconds = max(1e-9, sum(one["seconds"] for one in lines))
            values |= {f"time/{name}": sum(one[f"{name}_seconds"] for one in lines) / seconds for name in _TIMES}
            values |= {"images_per_second": sum(one["images"] for one in lines) / seconds}
            values |= {name: line[name] for name in ("epoch", "workers", "actors")}

        def act(tracker: "GeneralTracker") -> None:
            if tracker.name == "wandb":  # its own step cannot go back, as a run does after a kill
                tracker.log(values | {"step": line["step"]})
            elif tracker.name == "mlflow":  # it refuses all of a call for one odd name
                tracker.log({_for_mlflow(name): one for name, one in values.items()}, line["step"])
            else:
                tracker.log(values, line["step"])

        self._put(act)

    def show(self, grid: Image.Image, step: int, videos: Mapping[int, tuple[str, bytes]] = {}) -> None:
        """`videos` has the prompt and the MP4 of each, by its number. TensorBoard plays none."""

        def act(tracker: "GeneralTracker") -> None:
            if tracker.name == "tensorboard":
                tracker.log_images({"samples": np.asarray(grid.convert("RGB"))[None]}, step, dataformats="NHWC")
            elif tracker.name == "wandb":
                wandb = import_module("wandb")
                played = [wandb.Video(io.BytesIO(content), prompt, format="mp4") for prompt, content in videos.values()]
                tracker.log({"samples": wandb.Image(grid), "step": step} | ({"videos": played} if played else {}))
            else:
                (mlflow := import_module("mlflow")).log_image(grid, f"samples/step-{step:08d}.png")
                for number, (_, content) in videos.items():
                    (file := Path(self._scratch.name, f"{number:03d}.mp4")).write_bytes(content)
                    mlflow.log_artifact(str(file), f"samples/step-{step:08d}")

        self._put(act)

    def save(self) -> None:
        """In object storage, upload TensorBoard's files, with the lines that were logged before."""
        for thread, acts in self._queues.items():
            if thread.name == "tensorboard" and thread.is_alive() and not self._folder.location.is_local:
                reached = threading.Event()
                acts.put(lambda _, reached=reached: reached.set())  # type: ignore[misc]
                reached.wait(_SAVING_SECONDS)
        for file in Path(self._scratch.name).glob("tensorboard/events.*"):
            with suppress(OSError, Outage):
                (self._folder.tensorboard / file.name).write(file.read_bytes())

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSING_SECONDS
        for acts in self._queues.values():
            acts.put(None)
        for thread in self._queues:
            thread.join(max(0, deadline - time.monotonic()))
        self.save()
        self._scratch.cleanup()

    def _put(self, act: Act) -> None:
        for thread, acts in self._queues.items():
            if thread.is_alive() and acts.qsize() < _BACKLOG:
                acts.put(act)

    def _serve(self, name: str, acts: "queue.Queue[Act | None]") -> None:
        try:
            tracker, failures = self._start(name), 0
            while act := acts.get():
                try:
                    act(tracker)
                    failures = 0
                except Exception:
                    if (failures := failures + 1) == _FAILURES_IN_A_ROW:
                        raise
            tracker.finish()
        except Exception as error:
            log.info(f"Going on without {name}, which failed ({str(error)[:300]}). metrics.jsonl has every step.")

    def _start(self, name: str) -> "GeneralTracker":
        """A run keeps one identity with each tracker, across restarts."""
        from accelerate import PartialState, tracking

        PartialState() if PartialState._shared_state else PartialState(cpu=True)  # its trackers ask for their rank
        folder, project, title = self._folder, self._job.tracking.project, self._folder.location.name
        local = folder.location.path if folder.location.is_local else self._scratch.name
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker("tensorboard", local, purge_step=self._step and self._step + 1)
            tracker.main_process_only = False  # a survivor of any rank may add the last lines
            tracker.start()
            return tracker
        stored, settings = folder.location / f"trackers/{name}.json", flatten(stored_settings(self._job))
        try:
            known = read_json(stored, dict[str, str]) or {}
        except Damaged as error:
            known = {}
            log.warning(f"{error} The steps from here on are a new run in {name}.")
        earlier = known.get("id") if known.get("project") == project else None
        if name == "wandb":
            options = {"id": earlier or uuid.uuid4().hex, "name": title, "resume": "allow", "dir": local}
            tracker = tracking.WandBTracker(project, **options, settings={"console": "off"})
            tracker.start()
            tracker.run.define_metric("*", step_metric="step")
            identity = tracker.run.id
        else:
            tracker = tracking.MLflowTracker(project, run_id=earlier, run_name=title)
            tracker.start()
            identity = tracker.active_run.info.run_id
        stored.write(json.dumps({"project": project, "id": identity}).encode())
        if name == "wandb" or not earlier:  # MLflow refuses to change a parameter
            tracker.store_init_configuration({key: _redact(value) for key, value in settings.items()})
        return tracker
