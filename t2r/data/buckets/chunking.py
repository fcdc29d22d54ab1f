"""Splits long sequences into overlapping chunks, and decides which tensors are split."""

import numpy as np

from t2r.data.buckets.sequence_store import SequenceStore
from t2r.errors import T2RError


def split_into_chunks(frame_counts: np.ndarray, length: int, overlap: int) -> np.ndarray:
    """Returns one row of (sequence index, start frame) per chunk of at most `length` frames."""
    stride = length - overlap
    chunk_counts = np.maximum((frame_counts - overlap + stride - 1) // stride, 1)
    sequence_indices = np.repeat(np.arange(len(frame_counts)), chunk_counts)
    first_chunk_indices = np.cumsum(chunk_counts) - chunk_counts
    indices_in_sequence = np.arange(len(sequence_indices)) - first_chunk_indices[sequence_indices]
    return np.stack([sequence_indices, indices_in_sequence * stride], 1)


def find_length_offsets(store: SequenceStore, frame_counts: np.ndarray) -> dict[str, int]:
    """Returns `length - frame_count` for each tensor for which it is constant where present."""
    offsets = {}
    for path, lengths in store.lengths.items():
        is_present = lengths > 0 if store.specs[path].is_optional else slice(None)
        differences = np.unique((lengths - frame_counts)[is_present])
        if len(differences) <= 1:
            offsets[path] = int(differences.sum())
    return offsets


def find_chunked_paths(
    store: SequenceStore, length_offsets: dict[str, int], frames_path: str
) -> list[str]:
    """Returns the tensors with one step per frame. Each chunk gets the other tensors in full.

    Raises:
        T2RError: A sequence or a variable-length label does not have one step per frame.
    """
    chunked_paths = [path for path, offset in length_offsets.items() if offset == 0]
    for path, spec in store.specs.items():
        is_varlen_label = spec.is_varlen and path.startswith("labels/")
        if (spec.is_sequence or is_varlen_label) and store.owners.get(path) not in chunked_paths:
            raise T2RError(
                f"Long sequences cannot be split, since '{path}' does not have one step per frame "
                f"of '{frames_path}'. Add a bucket of {store.lengths[frames_path].max()} frames."
            )
    return chunked_paths
