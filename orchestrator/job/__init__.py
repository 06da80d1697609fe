"""The typed job: its schema, and how files and `key=value` overrides become one."""

from orchestrator.job.schema import Cache, Data, DataSet, Job, Lora, Model, Resources, Train, Validation

__all__ = ["Cache", "Data", "DataSet", "Job", "Lora", "Model", "Resources", "Train", "Validation"]
