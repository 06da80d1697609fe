"""What the command prints."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from orchestrator.doctor import checks, processes
from orchestrator.doctor.checks import Result
from orchestrator.errors import JobError
from orchestrator.job import Job


def examine(file: Path | None, overrides: Sequence[str], seconds: float, as_json: bool) -> int:
    """Returns the exit status: 2 if a check of the job failed, 1 if one of the machine did, and otherwise 0."""
    job, unread = None, []
    try:
        job = Job.load(file, overrides) if file else None
    except JobError as error:  # the machine can be checked all the same
        unread = [Result("job", "failed", str(error))]
        unread += [Result(check.name, "skipped", "The job cannot be read.") for check in checks.JOB]
    results, wanted = [], checks.MACHINE + checks.JOB if job else checks.MACHINE
    for result in itertools.chain(processes.results(wanted, job, seconds), unread):
        results.append(result)
        if not as_json:
            print(result, flush=True)
    if as_json:
        print(json.dumps({"checks": [result._asdict() for result in results]}))
    else:
        counts = Counter(result.status for result in results)
        print(f"\n{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped.")
    failed = {result.name for result in results if result.status == "failed"}
    return 2 if failed - {check.name for check in checks.MACHINE} else 1 if failed else 0
