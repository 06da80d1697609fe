"""Errors that reach the user as one plain message, which names the cause and the remedy."""


class JobError(Exception):
    """An error in the job or its data. The command exits with status 2."""


class RunError(Exception):
    """A run that could not go on, for a known reason outside the job. The command exits with status 1."""


class ExplainedError(RunError):
    """Its `reason` can be shown where its remedy does not apply."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason} {remedy}".strip())
        self.reason = reason


class Outage(ExplainedError):
    """Storage that stayed unreachable through every retry. The file that was asked for may be sound."""


class WorkerFailure(ExplainedError):
    """Restarting the workers did not help."""


class Stopped(RunError):
    """No failure: a stop that was asked for, and that came before the step's data did."""


class Unusable(Exception):
    """One sample that cannot be trained on. It is skipped, and the message is the reason."""


def missing_extra(purpose: str, extra: str) -> str:
    return f"{purpose} needs the '{extra}' extra: run pip install '.[{extra}]' in the project's folder"
