"""The typed job: its schema, and how files and `key=value` overrides become one."""

from orchestrator.job.schema import *  # noqa: F403
