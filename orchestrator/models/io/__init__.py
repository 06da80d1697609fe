"""Reading and writing models' files."""
