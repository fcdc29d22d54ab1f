import json

import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from t2r.episodes import open_episodes


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_steps_have_the_shapes_of_their_spaces(tmp_path, data_format):
    directory = tmp_path / "data/0"
    directory.mkdir(parents=True)
    box = {"type": "Box", "shape": [2, 1]}
    metadata = {
        "data_format": data_format,
        "total_episodes": 1,
        "observation_space": json.dumps({"type": "Dict", "subspaces": {"pose": box}}),
        "action_space": json.dumps({"type": "Discrete"}),
    }
    (directory.parent / "metadata.json").write_text(json.dumps(metadata))
    (directory / "metadata.json").write_text('{"total_steps": 2}')
    observations = [{"pose": [step, -step]} for step in range(3)]
    table = pa.table({"observations": observations, "actions": [5, 6, 0]})
    write_table = feather.write_feather if data_format == "arrow" else parquet.write_table
    write_table(table, directory / f"part-0.{data_format}")

    [episode] = open_episodes(tmp_path).episodes()
    assert episode.read("actions").tolist() == [5, 6]
    assert episode.final_keys == {"observations/pose"}
    assert episode.read_final("observations/pose").tolist() == [[[2], [-2]]]
