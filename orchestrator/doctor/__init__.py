"""`orchestrator doctor`: whether this machine can train, which fast paths work on it, and whether a job can start."""
