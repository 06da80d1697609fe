"""The typed job: its schema, and how files and `key=value` overrides become one."""

from orchestrator.job.schema import (
    Cache,
    Data,
    DataSet,
    EncoderPool,
    Job,
    Lora,
    Model,
    Resources,
    Tracking,
    Train,
    Validation,
)
from orchestrator.job.stage import Stage

__all__ = [
    "Cache",
    "Data",
    "DataSet",
    "EncoderPool",
    "Job",
    "Lora",
    "Model",
    "Resources",
    "Stage",
    "Tracking",
    "Train",
    "Validation",
]
