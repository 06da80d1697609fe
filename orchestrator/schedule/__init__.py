"""Which samples each step trains on: a pure function of the listing, the settings and the seed."""

from orchestrator.schedule.buckets import Bucket, Buckets
from orchestrator.schedule.steps import Cursor, MicroBatch, Schedule, Settings, Skip, Step, Visit

__all__ = ["Bucket", "Buckets", "Cursor", "MicroBatch", "Schedule", "Settings", "Skip", "Step", "Visit"]
