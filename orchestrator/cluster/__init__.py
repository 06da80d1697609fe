"""The Ray cluster: starting or joining one, and fitting a job to what it has."""
