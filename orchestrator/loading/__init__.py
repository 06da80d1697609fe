"""From the schedule to decoded and encoded micro-batches, without Ray."""
