"""A job's memory and arithmetic on a GPU, predicted from its configs with no GPU and no weights."""
