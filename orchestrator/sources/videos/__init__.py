"""Video files: what one holds, and the frames of a clip."""
