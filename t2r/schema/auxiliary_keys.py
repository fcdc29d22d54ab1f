"""Builds and parses the keys of auxiliary tensors, which distinguish data from padding."""

import enum
from collections.abc import Container


class Auxiliary(enum.StrEnum):
    """A kind of auxiliary tensor. Its key is the key of its owner, an underscore and this value.

    Attributes:
        LENGTH: The unpadded size of the owner's first axis.
        STEP_LENGTH: For a sequence of variable-length steps, the unpadded size of each step.
        PRESENT: Whether an optional owner has a value. A sequence has one flag per step.
        IN_EPISODE: For each step of a window, whether the step is inside the episode.
        OVERLAP: The number of leading steps of a chunk that repeat the previous chunk.
    """

    LENGTH = "length"
    STEP_LENGTH = "step_length"
    PRESENT = "present"
    IN_EPISODE = "in_episode"
    OVERLAP = "overlap"

    def build_key(self, owner_key: str) -> str:
        """Returns the key of this auxiliary tensor, such as 'tokens_length' for 'tokens'."""
        return f"{owner_key}_{self}"

    def parse_owner_key(self, key: str) -> str | None:
        """Inverts `build_key`. Returns None if `key` does not end with this kind's suffix."""
        suffix = f"_{self}"
        return key.removesuffix(suffix) if key.endswith(suffix) else None


# The auxiliary tensors that hold the unpadded sizes of an example's first and second axis.
LENGTH_KINDS = (Auxiliary.LENGTH, Auxiliary.STEP_LENGTH)


def parse_auxiliary_key(key: str, owner_keys: Container[str]) -> tuple[str, Auxiliary] | None:
    """Returns the owner and the kind of `key`, or None if its owner is not in `owner_keys`.

    'a_step_length' is the length of 'a_step' if that key exists, or else the step length of 'a'.
    """
    for kind in Auxiliary:
        owner_key = kind.parse_owner_key(key)
        if owner_key is not None and owner_key in owner_keys:
            return owner_key, kind
    return None


def find_auxiliary_keys(owner_key: str, keys: Container[str]) -> dict[Auxiliary, str]:
    """Returns the auxiliary keys of `owner_key` that are in `keys`, by kind."""
    return {kind: key for kind in Auxiliary if (key := kind.build_key(owner_key)) in keys}
