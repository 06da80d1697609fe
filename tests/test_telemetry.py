import io
import itertools

import pytest

from orchestrator import Job
from orchestrator.cluster.sizing import Shape
from orchestrator.telemetry import clock
from orchestrator.telemetry.progress import Console, Progress
from orchestrator.telemetry.summary import Tally, summarise

JOB = Job(model={"path": "m"}, data={"path": "d"})


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_phases_leave_no_gaps(monkeypatch):
    monkeypatch.setattr(clock.time, "perf_counter", itertools.count().__next__)
    timer = clock.Clock(cuda=False, phase="data_wait")
    timer.switch("compute")
    with timer.during("sync"):
        pass
    first = timer.lap().seconds()
    assert (first["data_wait"], first["compute"], first["sync"]) == (1, 2, 1)
    assert timer.lap().seconds()["compute"] == 1


def steps(count):
    return [Progress(n, 100, (n - 1) / 100, 0.25, 16, 2.0, 0.5, n == count) for n in range(1, count + 1)]


def test_a_pipe_gets_few_plain_lines(monkeypatch):
    stream = io.StringIO()
    console = Console(stream)
    for number, progress in enumerate(steps(20)):
        monkeypatch.setattr("time.monotonic", lambda now=2 * number: now)
        console.step(progress)
    lines = stream.getvalue().split("\n")
    assert len(lines) == 6 and "\r" not in stream.getvalue()
    assert lines[2] == "step 11/100  loss 0.2500  8.0 images/s  data wait 25%  ETA 2:58"


def test_a_terminal_gets_one_line_that_messages_do_not_break():
    stream = Terminal()
    console = Console(stream)
    first, last = steps(2)
    console.step(first)
    console.say("Skipped \x1b[2J\nbad.png")
    console.step(last)
    console.finish()
    shown = [line.rpartition("\r\x1b[K")[2] for line in stream.getvalue().split("\n")]
    assert shown[0] == "Skipped \\x1b[2J\\nbad.png"
    assert shown[1].startswith("step 2/100") and shown[2:] == [""]


@pytest.mark.parametrize(
    ("seconds", "gpus", "bottleneck", "setting"),
    [
        ({"compute": 10, "data_wait": 10}, 1, "input", "resources.cpus_per_worker to 4"),
        ({"compute": 10, "sync": 5}, 1, "sync", "train.batch_size"),
        ({"compute": 10, "checkpoint": 5}, 1, "checkpoint", "train.checkpoint_every"),
        ({"compute": 10, "launch": 10}, 1, "launch", "train.cuda_graphs"),
        ({"compute": 10, "launch": 10, "data_wait": 0.1}, 0, "compute", "data.resolution"),
    ],
)
def test_the_summary_names_the_bottleneck_and_its_setting(seconds, gpus, bottleneck, setting):
    summary = summarise(Tally(seconds=seconds), JOB, Shape(2, gpus, 4, 1), startup=5, wall=30)
    assert summary["bottleneck"] == bottleneck and setting in summary["advice"]
    assert sum(summary["seconds"].values()) == pytest.approx(30)
