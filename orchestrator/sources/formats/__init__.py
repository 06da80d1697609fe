"""One file for each format, and the parsers that they share."""
