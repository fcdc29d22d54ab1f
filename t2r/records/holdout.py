"""Assigns records, groups of examples and episodes to the training or the validation split.

Each function hashes its item into [0, 1) and holds it out if the hash is below `fraction`. An
assignment therefore depends on no other item, and a larger fraction holds out a superset. The hash
functions must never change: an existing run would then evaluate on its own training data.
"""

import hashlib
import zlib

from t2r.errors import T2RError
from t2r.schema.low_discrepancy import hash_to_unit_interval


def validate_holdout_fraction(parameter: str, fraction: float) -> None:
    """Raises a T2RError that names `parameter` unless `fraction` is in [0, 1)."""
    if not 0 <= fraction < 1:
        raise T2RError(f"{parameter} must be at least 0 and below 1, not {fraction}.")


def is_record_held_out(record: bytes, fraction: float) -> bool:
    """Assigns a record by its content, so that moving or reordering files has no effect."""
    return zlib.crc32(record) / 2**32 < fraction


def is_group_held_out(group: str | int, seed: int, fraction: float) -> bool:
    """Assigns a group of examples by its name or index. Each `seed` gives another assignment."""
    digest = hashlib.blake2b(f"{seed}/{group}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) / 2**64 < fraction


def is_episode_held_out(index: int, fraction: float) -> bool:
    """Assigns an episode by its index. Any positive `fraction` holds out episode 0.

    The hash is a low-discrepancy sequence, so even a small dataset gets nearly the exact fraction.
    """
    return bool(hash_to_unit_interval(index) < fraction)
