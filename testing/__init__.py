"""Models, data sets, servers and clusters for both the tests and the benchmarks."""

REHEARSAL = "BENCHMARK_REHEARSAL"
"""Set in the environment of a GPU's benchmark that runs on CPU."""
