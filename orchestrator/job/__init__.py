"""The typed job: its schema, and how files and `key=value` overrides become one."""

from orchestrator.job.data import Data, DataSet
from orchestrator.job.lora import Lora
from orchestrator.job.schema import Cache, EncoderPool, Job, Model, Resources, Tracking, Validation
from orchestrator.job.stage import Stage
from orchestrator.job.train import Train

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
