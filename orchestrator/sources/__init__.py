"""Data as users keep it, turned into shards and samples. A format is one file here, plus a line in `formats`."""
