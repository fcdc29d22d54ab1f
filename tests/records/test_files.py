from pathlib import Path

import pytest
import tensorflow as tf

from t2r import T2RError
from t2r.records.files import RecordFileWriter, read_records
from tests.fixtures.models import write_records

RECORDS = [bytes(range(start, start + 30)) for start in range(3)]
COMPRESSIONS = [None, "GZIP", "ZLIB"]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_read_records_reads_tensorflow_file(tmp_path, compression):
    assert list(read_records(write_records(tmp_path / "data", RECORDS, compression))) == RECORDS


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_read_records_rejects_every_truncation(tmp_path, compression):
    path = Path(write_records(tmp_path / "data", RECORDS, compression))
    content = path.read_bytes()
    record_boundaries = () if compression else (46, 92)  # A file that ends there is valid.
    for size in set(range(len(content))) - set(record_boundaries):
        path.write_bytes(content[:size])
        with pytest.raises(T2RError, match=str(path)):
            list(read_records(str(path)))


def test_read_records_reads_concatenated_gzip_files(tmp_path):
    paths = [Path(write_records(tmp_path / name, [name.encode()] * 2, "GZIP")) for name in "ab"]
    (tmp_path / "joined").write_bytes(b"".join(path.read_bytes() for path in paths))
    assert list(read_records(f"{tmp_path}/joined")) == [b"a", b"a", b"b", b"b"]


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_record_file_writer_output_is_readable_by_tensorflow(tmp_path, compression):
    path = str(tmp_path / "data")
    writer = RecordFileWriter(path, compression)
    for record in RECORDS:
        writer.write(record)
    writer.close()
    assert list(tf.data.TFRecordDataset(path, compression).as_numpy_iterator()) == RECORDS
