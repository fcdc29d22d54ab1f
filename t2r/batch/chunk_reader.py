"""Reads an input file in chunks, in the format that its name denotes."""

from collections.abc import Iterator

from t2r.batch.csv_rows import read_csv_chunks
from t2r.batch.object_rows import JsonChunk
from t2r.batch.rows import Chunk
from t2r.io.json_lines import read_json_blocks
from t2r.io.row_files import is_csv, is_json_lines


def read_chunks(path: str, max_rows: int, encoding: str = "utf-8") -> Iterator[Chunk]:
    """Returns the rows of a CSV, JSON Lines or TFRecord file in chunks of at most `max_rows`."""
    if is_csv(path):
        return read_csv_chunks(path, max_rows, encoding)
    if is_json_lines(path):
        return (JsonChunk(path, block) for block in read_json_blocks(path, encoding, max_rows))
    from t2r.batch.record_rows import read_record_chunks  # It imports TensorFlow.

    return read_record_chunks(path, max_rows)
