"""branch.json: the step of another run that this one began with."""

from dataclasses import asdict, dataclass

from orchestrator.runfolder import stored
from orchestrator.runfolder.folder import RunFolder, write_json
from orchestrator.runfolder.stored import Damaged, JsonObject


@dataclass(frozen=True)
class Branch:
    run: str
    step: int
    changes: list[str]
    """The settings that differ from that run's, in words."""
    warnings: list[str]
    """Of what could not be carried over."""
    given: JsonObject
    """The settings that shape the weights, as the job had them. By these the same command finds its branch again."""

    @property
    def origin(self) -> str:
        return f"{self.run}@{self.step}"

    def write(self, folder: RunFolder) -> None:
        write_json(folder.branch, asdict(self))


def read(folder: RunFolder) -> Branch | None:
    try:
        record = stored.read_json(folder.branch, Branch)
    except Damaged as error:
        raise Damaged(f"{error} Restore it, or delete it and carry the run on without --from.") from None
    return stored.shaped(record, Branch) if record else None


def in_summary(folder: RunFolder) -> JsonObject:
    branch = read(folder)
    return {"branch": {"run": branch.run, "step": branch.step, "changes": branch.changes}} if branch else {}
