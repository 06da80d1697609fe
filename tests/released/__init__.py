"""What has been released: its interface, the files that it wrote, and what it drew from a seed.

These tests and their expected values stay as they are when the package is rearranged. They use documented interfaces
only, apart from `internals.py`, which follows the code. `write.py` wrote the fixtures.
"""
