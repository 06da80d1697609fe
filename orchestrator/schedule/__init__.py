"""Which samples each step trains on: a pure function of the listing, the settings and the seed."""

from orchestrator.schedule.buckets import BucketKey, Buckets
from orchestrator.schedule.steps import BatchSpec, Cursor, SampleDraw, Schedule, Settings, Skip, Step

__all__ = ["BatchSpec", "BucketKey", "Buckets", "Cursor", "SampleDraw", "Schedule", "Settings", "Skip", "Step"]
