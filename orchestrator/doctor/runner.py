"""Checks run side by side, each in its own process, so that one which crashes, hangs or spoils CUDA hides no other."""

import itertools
import json
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from orchestrator.cluster.connection import given_address
from orchestrator.doctor import checks
from orchestrator.doctor.checks import Check, Failed, Result, Skipped
from orchestrator.errors import JobError, RunError
from orchestrator.job import Job
from orchestrator.text import first_line, redact

_ORPHAN_SECONDS = 60  # this long after its time is up, a check whose parent was killed ends itself


def examine(file: Path | None, overrides: Sequence[str], seconds: float, as_json: bool) -> int:
    """Returns the exit status: 2 if a check of the job failed, 1 if one of a machine did, and otherwise 0."""
    job, unread = None, []
    try:
        job = Job.load(file, overrides) if file else None
    except JobError as error:  # the machine can be checked all the same
        unread = [Result("job", "failed", str(error))]
        unread += [Result(check.name, "skipped", "The job cannot be read.") for check in checks.JOB]
    found, of_job = [], checks.JOB if job else ()
    if given_address():
        pending = itertools.chain(results(of_job, job, seconds), unread, _of_cluster(job, seconds))
    else:
        pending = itertools.chain(results(checks.MACHINE + of_job, job, seconds), unread)
    for result in pending:
        found.append(result)
        if not as_json:
            print(result, flush=True)
    if as_json:
        print(json.dumps({"checks": [result._asdict() for result in found]}))
    else:
        counts = Counter(result.status for result in found)
        print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.")
    failed = {result.name for result in found if result.status == "failed"}
    return 2 if failed & checks.OF_THE_JOB else 1 if failed else 0


def _of_cluster(job: Job | None, seconds: float) -> Iterator[Result]:
    """Joining it is a check too, since Ray waits many minutes for a head that does not answer."""
    with tempfile.NamedTemporaryFile("r", prefix="doctor-") as file:
        check = checks.CLUSTER._replace(arguments=(seconds, Path(file.name)))
        yield from results([check], job, 4 * seconds + 2 * checks.TASK_SECONDS)  # to join, and for three rounds
        for name, status, detail in map(json.loads, file):
            yield Result(name, status, redact(detail))


def results(wanted: Sequence[Check], job: Job | None, seconds: float) -> Iterator[Result]:
    """In the order of `wanted`. All have ended after `seconds`."""
    deadline = time.monotonic() + seconds
    with tempfile.TemporaryDirectory(prefix="doctor-", ignore_cleanup_errors=True) as scratch, ExitStack() as stack:
        started = []
        for check in wanted:
            (folder := Path(scratch, check.name)).mkdir()
            (folder / "request").write_bytes(pickle.dumps((check, job)))
            with (folder / "log").open("wb") as log:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, folder, str(seconds)],
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # so that its compilers and ranks can be ended with it
                )
            stack.callback(_end, process)
            started.append((check, folder, process))
        for check, folder, process in started:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
            result = _outcome(check, folder, process.poll(), seconds)
            yield result._replace(detail=redact(result.detail))


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a group that has ended
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _outcome(check: Check, folder: Path, status: int | None, seconds: float) -> Result:
    if (folder / "result").exists():
        return pickle.loads((folder / "result").read_bytes())
    if status is None:
        late = f"It had not ended after {seconds:g} s. On a slow machine, raise --seconds."
        if check.may_be_slow:
            return Result(check.name, "skipped", late)
        return Result(check.name, "failed", f"{late} Otherwise it hangs. {check.remedy}")
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last_words = (folder / "log").read_text(errors="replace").strip().splitlines()[-1:]
    cause = "; ".join([str(how), *last_words])[:300]
    return Result(check.name, "failed", f"Its process died ({cause}). {check.remedy}")


def run(check: Check, job: Job | None) -> Result:
    """In this process."""
    try:
        return Result(check.name, "passed", pkgutil.resolve_name(check.function)(job, *check.arguments))
    except Skipped as reason:
        return Result(check.name, "skipped", str(reason))
    except (Failed, JobError, RunError) as error:
        return Result(check.name, "failed", str(error))
    except Exception as error:
        return Result(check.name, "failed", f"{type(error).__name__}: {first_line(error).rstrip('.')}. {check.remedy}")


def _serve(folder: Path, seconds: float) -> None:
    signal.alarm(int(seconds) + _ORPHAN_SECONDS)
    tempfile.tempdir = str(folder)  # the parent removes it, also after a crash
    (folder / "partial").write_bytes(pickle.dumps(run(*pickle.loads((folder / "request").read_bytes()))))
    (folder / "partial").rename(folder / "result")
    os._exit(0)  # an orderly exit takes seconds, and may hang after a CUDA error


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), float(sys.argv[2]))
