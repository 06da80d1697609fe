"""Fine-tune diffusion models with Ray Data CPU actors feeding Ray Train workers.

>>> run = orchestrator.train(orchestrator.Job.load("jobs/demo.yaml", ["train.steps=50"]))
>>> run.summary, run.metrics, run.pipeline()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.api.comparison import compare
    from orchestrator.api.control import control
    from orchestrator.api.inspection import inspect
    from orchestrator.api.planning import plan
    from orchestrator.api.probe import tune
    from orchestrator.api.run import Run
    from orchestrator.api.status import status
    from orchestrator.api.stream import Stream
    from orchestrator.api.sweeps import Sweep, sweep
    from orchestrator.api.training import Running, start, train
    from orchestrator.errors import JobError, RunError, Unusable
    from orchestrator.job import Job
    from orchestrator.training.own_code.hooks import CallbackContext

__all__ = ["CallbackContext", "Job", "JobError", "Run", "RunError", "Running", "Stream", "Sweep", "Unusable"]
__all__ += ["compare", "control", "inspect", "plan", "start", "status", "sweep", "train", "tune"]

# Every Ray actor imports this package, so a name loads its module only when it is first used.
_HOMES = {
    "Job": "job",
    "CallbackContext": "training.own_code.hooks",
    **dict.fromkeys(("JobError", "RunError", "Unusable"), "errors"),
    "Run": "api.run",
    **dict.fromkeys(("train", "start", "Running"), "api.training"),
    **dict.fromkeys(("sweep", "Sweep"), "api.sweeps"),
    "compare": "api.comparison",
    "control": "api.control",
    "status": "api.status",
    "inspect": "api.inspection",
    "Stream": "api.stream",
    "plan": "api.planning",
    "tune": "api.probe",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(f"orchestrator.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
