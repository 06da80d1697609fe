"""Fine-tune diffusion models with Ray Data CPU actors feeding Ray Train workers.

>>> run = orchestrator.train(orchestrator.Job.load("jobs/demo.yaml", ["train.steps=50"]))
>>> run.summary, run.metrics, run.pipeline()
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.errors import JobError, RunError, Unusable
    from orchestrator.job import Job
    from orchestrator.run import Run, train
    from orchestrator.run.background import Running, start
    from orchestrator.run.comparison import compare
    from orchestrator.run.own_loop import Stream
    from orchestrator.run.probe import tune

__all__ = ["Job", "JobError", "Run", "RunError", "Running", "Stream", "Unusable", "compare", "start", "train", "tune"]

# Every Ray actor imports this package, so a name loads its module only when it is first used.
_HOMES = {
    "Job": "job",
    **dict.fromkeys(("JobError", "RunError", "Unusable"), "errors"),
    **dict.fromkeys(("Run", "train"), "run"),
    **dict.fromkeys(("Running", "start"), "run.background"),
    "compare": "run.comparison",
    "Stream": "run.own_loop",
    "tune": "run.probe",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(import_module(f"orchestrator.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
