"""Running a job from the process that launched it: preparing it, starting workers, and restarting them."""
