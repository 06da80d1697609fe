"""A job's loss, callbacks and metrics travel in one pickle, so that they share in a worker what they shared at home."""

import copy
import inspect
import os
import sys
from typing import Any

from orchestrator.job import code
from orchestrator.job.code import Code
from orchestrator.job.schema import Job
from orchestrator.logs import log


def joined(job: Job) -> Job:
    """With all three loaded, and each file run once."""
    train, files = job.train, dict[str, dict[str, Any]]()
    kinds = {"loss": [train.loss], "callback": train.callbacks, "metric": job.validation.metrics}
    loaded = {
        what: [copy.copy(Code.named(one, what, files)) if ":" in one else one for one in names]
        for what, names in kinds.items()
    }
    codes = [one for names in loaded.values() for one in names if isinstance(one, Code)]
    if len(codes) > 1:
        earlier = code.Copies()
        pack = code.pack([_original(one, earlier) for one in codes], "Your code", as_copy=True, keeps_modules=True)
        for place, one in enumerate(codes):
            one.shared = pack, place
    changes = {"train.loss": loaded["loss"][0], "train.callbacks": loaded["callback"]}
    return job.replace(changes | {"validation.metrics": loaded["metric"]})


def sendable(job: Job) -> Job:
    """For another process, in which the objects that were given from Python no longer exist."""
    names = (job.train.loss, *job.train.callbacks, *job.validation.metrics)
    return joined(job) if any(isinstance(one, Code) for one in names) else job


def _original(found: Code, earlier: code.Copies) -> object:
    """A file that other code has imported is taken from that module. Only what has the same digest will do."""
    home, _, attribute = found.rpartition(":")
    candidates = [found.original.value]
    if code.names_file(home):
        for module in list(sys.modules.values()):
            file = str(inspect.getattr_static(module, "__file__", None))  # which loads no lazy module
            if file.endswith(os.path.basename(home)) and os.path.realpath(file) == os.path.realpath(home):
                candidates.insert(0, getattr(module, attribute, None))
    for one in candidates:
        if one is not None and Code.of(one).digest == found.digest:
            return one
    if not found.shared:
        log.warning(
            f"{found} runs as it was when the job was given it, and has changed or left its process since. So it "
            "shares no variable with your other loss, callbacks and metrics. If it should, give it to the job again."
        )
    return earlier.of(found)
