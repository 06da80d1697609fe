"""Randomness as a function of what it is for, so that no generator's state is ever saved."""

import hashlib
import random
import sys
import threading

import numpy as np

GLOBAL_GENERATORS = threading.RLock()
"""Hold it from seeding the global generators of `random`, NumPy or torch to the last draw: all threads share them."""


def seed_for(*key: int | str) -> int:
    """A 63-bit seed, unrelated to that of any other key."""
    return int.from_bytes(hashlib.blake2b(ascii(key).encode(), digest_size=8).digest(), "little") >> 1


def seed_host(seed: int) -> None:
    """The global generators other than a GPU's, without importing torch. Hold `GLOBAL_GENERATORS`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def random_ints(count: int, *key: int | str) -> list[int]:
    # NumPy keeps a bit generator's raw output the same in every release, which it does not promise for `Generator`.
    raw: list[int] = np.random.PCG64(seed_for(*key)).random_raw(count).tolist()
    return raw


def permutation(count: int, *key: int | str) -> list[int]:
    return sorted(range(count), key=random_ints(count, *key).__getitem__)
