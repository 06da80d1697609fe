"""The cache of encoder outputs. Losing any part of it costs only time."""
