"""Users' data, turned into shards and samples. A format is a file in `formats`, and a line in `registry`."""
