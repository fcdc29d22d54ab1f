import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from t2r.data.buckets.chunking import split_into_chunks


@given(st.lists(st.integers(0, 60), min_size=1), st.integers(1, 12), st.integers(0, 11))
def test_split_into_chunks_partitions_new_frames(frame_counts, length, overlap):
    overlap %= length
    chunks = split_into_chunks(np.array(frame_counts), length, overlap)
    for index, frame_count in enumerate(frame_counts):
        new_frames = [
            range(start + overlap if start else 0, min(start + length, frame_count))
            for start in chunks[chunks[:, 0] == index, 1]
        ]
        assert [frame for frames in new_frames for frame in frames] == list(range(frame_count))
        assert all(new_frames) or (frame_count == 0 and len(new_frames) == 1)
