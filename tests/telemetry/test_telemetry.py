import io
import itertools

from orchestrator.telemetry.progress import Console, Progress
from orchestrator.telemetry.time_left import StepWork, TimeLeft, Workload
from orchestrator.telemetry.timer import StepTimer


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_phases_leave_no_gaps(monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count().__next__)
    timer = StepTimer(cuda=False, phase="data_wait")
    timer.note({"awaited": 0.75})
    timer.switch("compute")
    with timer.during("sync"):
        pass
    first = timer.end_step().seconds()
    assert (first["data_wait"], first["copy"], first["compute"], first["sync"]) == (0.75, 0.25, 2, 1)
    assert timer.end_step().seconds()["compute"] == 1


def steps(count):
    left = TimeLeft(Workload())
    plain = [Progress(n, 100, (n - 1) / 100, 0.25, 16, 2.0, 0.5, n == count) for n in range(1, count + 1)]
    return [one._replace(seconds_left=left.add(one, StepWork())) for one in plain]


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
    console.log("Skipped \x1b[2J\nbad.png")
    console.step(last)
    console.finish()
    shown = [line.rpartition("\r\x1b[K")[2] for line in stream.getvalue().split("\n")]
    assert shown[0] == "Skipped \\x1b[2J\\nbad.png"
    assert shown[1].startswith("step 2/100") and shown[2:] == [""]
