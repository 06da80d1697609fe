"""A run's files, on a local disk or in object storage."""

from orchestrator.runfolder.checkpoints import Checkpoint, Checkpoints
from orchestrator.runfolder.folder import RunFolder
from orchestrator.runfolder.journal import Journal
from orchestrator.runfolder.stored import JsonObject

__all__ = ["Checkpoint", "Checkpoints", "Journal", "JsonObject", "RunFolder"]
