"""One file for each subclass of `Method`."""
