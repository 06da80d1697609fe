"""Faster ways to run a step, each checked against the plain way."""
