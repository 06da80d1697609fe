"""What users call: `train`, `start`, `tune`, `compare`, `Run`, `Stream`, and the work of the other commands."""
