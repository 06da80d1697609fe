"""Which samples each step trains on: a pure function of the listings, the settings and the seed."""

from orchestrator.schedule.buckets import BucketKey, Buckets
from orchestrator.schedule.draws import BatchSpec, SampleDraw
from orchestrator.schedule.settings import Settings
from orchestrator.schedule.steps import Cursor, Schedule, Skip, Step

__all__ = ["BatchSpec", "BucketKey", "Buckets", "Cursor", "SampleDraw", "Schedule", "Settings", "Skip", "Step"]
