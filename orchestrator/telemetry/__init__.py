"""Where the time goes, and how the user is told."""
