"""Functions that modify and read the LeRobot fixtures."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from t2r.episodes import open_episodes
from tests.episodes.helpers import update_json

CAMERA = "observation.images.image"
DATA_FILE = "data/chunk-000/file-000.parquet"
METADATA_FILE = "meta/episodes/chunk-000/file-000.parquet"
VIDEO_FILE = f"videos/{CAMERA}/chunk-000/file-000.mp4"


def update_columns(path, columns):
    """Adds or replaces columns of a Parquet file. None removes a column."""
    table = pq.read_table(path)
    columns = {name: table[name] for name in table.column_names} | columns
    table = pa.table({name: values for name, values in columns.items() if values is not None})
    pq.write_table(table, path, row_group_size=4)


def add_feature(path, key, values=None, **feature):
    """Declares a feature of a v3.0 dataset, and stores `values` as its column."""
    features = json.loads((path / "meta/info.json").read_text())["features"]
    update_json(path / "meta/info.json", features=features | {key: feature})
    if values is not None:
        update_columns(path / DATA_FILE, {key: values})


def read_key(path, key):
    return np.concatenate([episode.read(key) for episode in open_episodes(path).episodes()])
