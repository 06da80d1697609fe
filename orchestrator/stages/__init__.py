"""Ready model stages, for a job to name as `orchestrator.stages:Captioner`. Each file is an example of a stage too."""

from orchestrator.stages.captioner import Captioner
from orchestrator.stages.clip_score import ClipScore
from orchestrator.stages.depth import Depth
from orchestrator.stages.near_duplicates import NearDuplicates

__all__ = ["Captioner", "ClipScore", "Depth", "NearDuplicates"]
