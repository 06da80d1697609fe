"""Ready model stages."""
