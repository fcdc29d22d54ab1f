import numpy as np

from t2r.data import DefaultRecordInputGenerator
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import read_features, serialize_example, write_records


def test_portable_dataset_shards_files_among_hosts(tmp_path):
    for file_index in range(4):
        records = [serialize_example(id=10 * file_index + index) for index in range(10)]
        write_records(tmp_path / str(file_index), records)
    generator = DefaultRecordInputGenerator(tmp_path, 20, shuffle_buffer_bytes=0)
    specs = {"id": Spec([], "int64")}
    ids_by_host = [
        read_features(generator, specs, "train", 400, shard=(host_index, 2), portable=True).id
        for host_index in range(2)
    ]
    assert [len(ids) for ids in ids_by_host] == [4000, 4000]
    np.testing.assert_array_equal(np.bincount(np.concatenate(ids_by_host)), 200)
