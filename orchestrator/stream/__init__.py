"""From the schedule to each rank's decoded micro-batches: on Ray Data (`graph`), or in one process (`local`)."""
