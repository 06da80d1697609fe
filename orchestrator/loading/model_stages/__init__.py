"""The stages that run once for each sample, and whose outputs are kept. None of this needs Ray."""
