"""Where the time goes, and how that is shown."""
