"""Runs as pages and charts, for a browser or a notebook. Users' text enters them only through an escaping template."""
