"""Errors that reach the user as one plain message, which names the cause and the remedy."""


class JobError(Exception):
    """An error in the job or its data. The command exits with status 2."""


class ShardedOutOfMemory(JobError):
    """Sharded workers cannot try a pass again by themselves. New ones may fit, with every block recomputed."""


class RunError(Exception):
    """A run that could not go on, for a known reason outside the job. The command exits with status 1."""


class ExplainedError(RunError):
    """Its `reason` can be shown where its remedy does not apply."""

    def __init__(self, reason: str, remedy: str = "") -> None:
        super().__init__(f"{reason} {remedy}".strip())
        self.reason = reason


class Outage(ExplainedError):
    """Storage that stayed unreachable through every retry. The file that was asked for may be sound."""


class DataChanged(ExplainedError):
    """A shard is no longer the one that was listed, so positions in it would pair images with the wrong captions."""


class WorkerFailure(ExplainedError):
    """Restarting the workers did not help."""


class Stopped(RunError):
    """No failure: a stop that was asked for, and that came before the step's data did."""


class PeerLost(RuntimeError):
    """Another worker has died or hangs. This one may still hold the last whole step."""


class Unusable(Exception):
    """One sample that cannot be trained on. It is skipped, and the message is the reason."""

    heading: str | None = None
    """Where the reason has a path or an address, the reason without it. `inspect` counts the samples under it."""

    def __init__(self, *message: object, heading: str | None = None) -> None:
        super().__init__(*message)
        if heading is not None:  # a subclass may have its own, and an instance's attributes enter a stage's digest
            self.heading = heading

    def in_field(self, name: str) -> "Unusable":
        """With the field's name in front, unless it is the sample's own image."""
        prefix = "" if name == "image" else f"{name} image: "
        return Unusable(f"{prefix}{self}", heading=self.heading and prefix + self.heading)


def missing_extra(purpose: str, extra: str) -> str:
    return f"{purpose} needs the '{extra}' extra: run pip install '.[{extra}]' in the project's folder"
