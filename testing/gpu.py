"""`make gpu-check` and `make gpu-bench`. Without a GPU, both are a rehearsal of the same code on CPU.

Each check or part has a process of its own, so one failure hides no other. As each ends, it adds a line to
results.jsonl and its output to log.txt.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from orchestrator.doctor.machine import driver_version
from testing import REHEARSAL
from testing.clusters import Program

ROOT = Path(__file__).parent.parent
# The longest first. Each is pytest's arguments.
CHECKS = {
    "main-job": ["tests/gpu/test_main_job.py"],
    "fallbacks": ["tests/gpu/test_fallbacks.py"],
    "real-encoders": ["tests/workflows/test_real_encoders.py"],
    "two-workers": ["tests/gpu/test_workers.py", "-k", "test_two"],
    "families": ["tests/gpu/test_families.py", "-k", "test_a_family"],
    "methods": ["tests/gpu/test_families.py", "-k", "not test_a_family"],
    "memory": ["tests/gpu/test_memory.py"],
    "graphs": ["tests/gpu/test_graphs.py"],
    "own-code": ["tests/gpu/test_own_code.py"],
    "encoder-pool": ["tests/gpu/test_workers.py", "-k", "not test_two"],
    "doctor": ["tests/gpu/test_doctor.py"],
}
PARTS = {
    **{part: f"targets:{part}" for part in ("lora8", "lora1", "full8", "sdxl", "flux", "buckets")},
    **{f"large-{part}": f"large:{part}" for part in ("sdxl", "flux", "qwen-image")},
    "compiling": "compiling",
    "leads": "leads",
    "video": "video_training",
}
_GPU_SECONDS, _REHEARSAL_SECONDS = 450, 1800
_GRACE_SECONDS = 10

Result = dict[str, Any]


class Task(NamedTuple):
    arguments: Sequence[object]
    read: Callable[[int, str], Result]
    """From its exit status and output to its `status` and whatever else it found."""


def check(name: str, scratch: Path) -> Task:
    report = scratch / f"{name}.xml"

    def read(status: int, output: str) -> Result:
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        failed = [case.get("name") for case in cases if {"failure", "error"} & {part.tag for part in case}]
        skipped = {case.get("name"): one.get("message") for case in cases for one in case.iter("skipped")}
        passed = len(cases) - len(failed) - len(skipped)
        figures = {one.get("name"): one.get("value") for case in cases for one in case.iter("property")}
        verdict = "failed" if status or failed else "passed" if passed else "skipped"
        return {"status": verdict, "passed": passed, "failed": failed, "skipped": skipped, "figures": figures}

    options = ["-v", "-s", "--durations=5", "-p", "no:cacheprovider", f"--basetemp={scratch / name}"]
    options += [f"--junitxml={report}", "-o", "junit_family=xunit1"]  # the one that has a test's properties
    return Task([sys.executable, "-m", "pytest", *options, *CHECKS[name]], read)


def part(name: str, scratch: Path) -> Task:
    def read(status: int, output: str) -> Result:
        rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]
        figures = {row[0]: " ".join(row[1:]).strip() for row in rows if row[0] != "Figure"}
        missed = (
            status == 1 and "Traceback" not in output and any(value.endswith("MISSED") for value in figures.values())
        )
        return {"status": "missed" if missed else "failed" if status or not figures else "passed", "figures": figures}

    return Task([sys.executable, "-m", "benchmarks", PARTS[name]], read)


def results(
    tasks: Mapping[str, Task], scratch: Path, environment: Mapping[str, str], at_once: int, seconds: float, each: bool
) -> Iterator[tuple[Result, str]]:
    """Each one's result and output, as it ends. The limit of `seconds` is for `each`, or else for all together."""
    waiting, running, began = list(tasks), dict[str, tuple[Program, float]](), time.monotonic()
    interrupted: set[str] = set()
    try:
        while waiting or running:
            now = time.monotonic()
            if waiting and not each and now - began > seconds:
                yield {"name": waiting.pop(0), "status": "failed", "error": "No time was left to start it."}, ""
            elif waiting and len(running) < at_once:
                name = waiting.pop(0)
                running[name] = Program(tasks[name].arguments, scratch / f"{name}.log", environment, ROOT), now
            for name, (program, started) in list(running.items()):
                over = now - (started if each else began) - seconds
                if over > 0 and name not in interrupted and program.process.poll() is None:
                    interrupted.add(name)
                    program.interrupt()  # so that its output shows where it stood
                if over > _GRACE_SECONDS or program.process.poll() is not None:
                    running.pop(name)[0].kill()
                    result = {"name": name, **tasks[name].read(program.process.returncode, program.output)}
                    if name in interrupted:
                        result |= {"status": "failed", "error": f"It was ended at the limit of {seconds:g} s."}
                    yield result | {"seconds": round(now - started)}, program.output
            time.sleep(0.1)
    finally:
        for program, _ in running.values():
            program.kill()


def _gpu() -> str | None:
    """Its name, asked in another process so that this one holds none of its memory."""
    ask = "import torch; torch.cuda.is_available() and print(torch.cuda.get_device_name(), 'torch', torch.__version__)"
    name = subprocess.run([sys.executable, "-c", ask], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()
    if not name and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and driver_version():
        sys.exit("This machine has a GPU that torch cannot use. 'orchestrator doctor' says why.")
    return name or None


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m testing.gpu", description=__doc__)
    parser.add_argument("kind", choices=("check", "bench"))
    parser.add_argument(
        "names", nargs="*", help=f"checks: {', '.join(CHECKS)}; parts: {', '.join(PARTS)}; default: all"
    )
    parser.add_argument("--without", nargs="*", default=[], help="names to leave out")
    parser.add_argument("--to", type=Path, help="the folder for the results; default: runs/gpu-KIND")
    parser.add_argument("--seconds", type=float, help=f"for all checks, or for each part; default: {_GPU_SECONDS}")
    options = parser.parse_args()
    known, make = (CHECKS, check) if options.kind == "check" else (PARTS, part)
    if unknown := {*options.names, *options.without} - set(known):
        parser.error(f"nothing is called {min(unknown)}. Choose from {', '.join(known)}")
    names = [name for name in dict.fromkeys(options.names or known) if name not in options.without]

    gpu, cpus, folder = _gpu(), os.cpu_count() or 1, options.to or Path(f"runs/gpu-{options.kind}")
    device = gpu or "a rehearsal on CPU, which says nothing about a GPU"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    timed = options.kind == "bench" and gpu is not None
    environment |= {} if timed else {"OMP_NUM_THREADS": "1"}
    environment |= {} if gpu else {REHEARSAL: "1"}
    seconds = options.seconds or (_GPU_SECONDS if gpu else _REHEARSAL_SECONDS)
    print(f"gpu-{options.kind}: {device}. Results: {folder}", flush=True)
    folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    counts = Counter[str]()
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        (folder / "results.jsonl").open("w", buffering=1) as lines,
        (folder / "log.txt").open("w", buffering=1) as log,
    ):
        tasks = {name: make(name, Path(scratch)) for name in names}
        at_once, each = 1 if timed else cpus, options.kind == "bench"
        for result, output in results(tasks, Path(scratch), environment, at_once, seconds, each):
            counts[result["status"]] += 1
            print(json.dumps(result | {"gpu": gpu}), file=lines)
            print(f"===== {result['name']}: {result['status']} =====\n{output}", file=log)
            print(_shown(result, output), flush=True)
    print(f"{', '.join(f'{number} {status}' for status, number in counts.items())}: {device}.")
    sys.exit(bool(counts["failed"] or counts["missed"]))


def _shown(result: Result, output: str) -> str:
    lines = [f"{result['status']:<8} {result['name']:<14} {result.get('seconds', 0):>4} s  {result.get('error', '')}"]
    lines += [f"{name}: {value}" for name, value in result.get("figures", {}).items()]
    lines += [f"skipped {name}: {reason}" for name, reason in result.get("skipped", {}).items()]
    lines += output.splitlines()[-25:] if result["status"] == "failed" else []
    return "\n    ".join(line.rstrip() for line in lines)


if __name__ == "__main__":
    main()
