"""The Ray Data graph that runs `loading` on actors, and brings each rank its micro-batches. Start at `graph`."""
