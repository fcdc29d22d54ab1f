"""Tests that a record generator reports each fault with its file, record and feature."""

import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import DefaultRecordInputGenerator
from t2r.graphs.assertions import translate_tagged_errors
from t2r.io.record_frames import compute_checksum
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import read_features, serialize_example, write_records

SPECS = {
    "image": Spec((8, 8, 3), tf.uint8, "camera", data_format="jpeg"),
    "joints": Spec((2,), tf.float32),
    "id": Spec((), tf.uint8),
}
RECORDS_PER_FILE = 10


def create_jpeg(height=8, width=8):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    return tf.io.encode_jpeg(pixels).numpy()


def create_record(record_id, **overrides):
    """Returns a valid record with `overrides` applied. None removes a feature."""
    features = {"camera": create_jpeg(), "joints": [1.0, 2.0], "id": record_id} | overrides
    return serialize_example(
        **{name: value for name, value in features.items() if value is not None}
    )


def write_dataset(directory, replacements):
    """Writes the files a and b, replaces records of b by index, and returns the path of b."""
    indices = range(RECORDS_PER_FILE)
    write_records(directory / "a", map(create_record, indices))
    records = [replacements.get(index) or create_record(10 + index) for index in indices]
    return Path(write_records(directory / "b", records))


def flip_bit(content, record_index, offset):
    data = bytearray(content)
    data[record_index * (len(data) // RECORDS_PER_FILE) + offset] ^= 1
    return bytes(data)


def read_dataset(directory, options, mode=ModeKeys.TRAIN, specs=SPECS):
    return read_features(DefaultRecordInputGenerator(directory, 4, **options), specs, mode, 5)


@pytest.fixture(params=[{}, {"memory_budget_bytes": 0}], ids=["in_memory", "streamed"])
def options(request):
    return request.param


@pytest.fixture
def directory_with_four_bad_records(tmp_path):
    """A dataset in which the IDs 11 and 12 are invalid, 15 is corrupt and 19 is truncated."""
    replacements = {1: create_record(11, joints=[1.0] * 3), 2: create_record(12, joints=[1.0])}
    path = write_dataset(tmp_path, replacements)
    path.write_bytes(flip_bit(path.read_bytes(), 5, 100)[:-20])
    return tmp_path


@pytest.mark.parametrize(
    ("create_overrides", "message"),
    [
        (
            lambda: {"camera": create_jpeg(6, 8)},
            r"'camera' is a 6x8x3 JPEG, but the model declares \(8, 8, 3\) uint8 jpeg for "
            r"features.image. Resize in a preprocessor",
        ),
        (lambda: {"camera": create_jpeg()[:-60]}, "'camera' is a 8x8x3 JPEG.*image is corrupt"),
        (lambda: {"camera": b"text"}, "'camera' is a string of 4 bytes.*JPEG.*PNG"),
        (lambda: {"joints": [1.0, 2.0, 3.0]}, r"'joints' is 3 float values.*\(2,\) float32"),
        (lambda: {"joints": [1, 2]}, "'joints' is 2 int64 values.*integer dtype"),
        (lambda: {"joints": []}, "'joints' is empty.*optional"),
        (lambda: {"id": 300}, r"'id' is 1 int64 value \(300\).*out of range for uint8"),
        (
            lambda: {"joints": None, "Joint": [1.0, 2.0]},
            "'joints' is missing.*Did you mean 'Joint'",
        ),
    ],
    ids=["size", "corrupt", "not_image", "count", "dtype", "empty", "range", "missing"],
)
def test_generator_explains_invalid_feature(tmp_path, options, create_overrides, message):
    write_dataset(tmp_path, {7: create_record(0, **create_overrides())})
    with pytest.raises(T2RError, match=f"{tmp_path}/b, record 7: feature {message}"):
        read_dataset(tmp_path, options)


def test_generator_rejects_record_that_is_not_an_example(tmp_path, options):
    write_dataset(tmp_path, {3: b"\xff\xff\xff"})
    with pytest.raises(T2RError, match="b, record 3: the record is neither a tf.Example"):
        read_dataset(tmp_path, options, ModeKeys.EVAL)


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: content[:-20], "b, record 9: the file is truncated"),
        (lambda _: b"", "b is empty"),
        (lambda _: gzip.compress(b""), "b is empty"),
        (lambda _: b"time,x,y\n0,1,2\n", "b is not a TFRecord file"),
        (lambda content: flip_bit(content, 4, 100), "b, record 4: .*checksum mismatch"),
        (lambda content: flip_bit(content, 4, 2), "b, record 4: .*header is corrupt"),
    ],
    ids=["truncated", "empty", "empty_gzip", "csv", "checksum", "header"],
)
def test_generator_rejects_corrupt_file(tmp_path, options, corrupt_content, message):
    path = write_dataset(tmp_path, {})
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(T2RError, match=message):
        read_dataset(tmp_path, options)


def test_generator_rejects_oversized_record_by_header(tmp_path, options):
    length = struct.pack("<Q", 2**36)
    with write_dataset(tmp_path, {}).open("ab") as file:
        file.write(length + struct.pack("<I", compute_checksum(length)))
    with pytest.raises(T2RError, match="record 10: .* 68,719,476,736 bytes, and the limit is"):
        read_dataset(tmp_path, options)


def test_generator_rejects_oversized_image_by_header(tmp_path, options):
    jpeg = bytearray(create_jpeg())
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    write_dataset(tmp_path, {2: create_record(0, camera=bytes(jpeg))})
    specs = {"camera": Spec((None, None, 3), tf.uint8, data_format="jpeg")}
    with pytest.raises(T2RError, match="record 2: .*60000x60000x3 JPEG.*67,108,864 pixels"):
        read_dataset(tmp_path, options, specs=specs)


def test_image_size_check_ignores_embedded_thumbnail():
    def insert_thumbnail(jpeg):
        thumbnail = create_jpeg()
        return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + jpeg[2:]

    def decode_second_crop(*jpegs):
        images = EncodedImages(tf.constant(list(map(insert_thumbnail, jpegs))), SPECS["image"])
        with translate_tagged_errors():
            return images.dispatch_by_format(
                lambda batch: batch.decode_image(batch.contents[1], [0, 0, 4, 4])
            )

    assert decode_second_crop(create_jpeg(), create_jpeg()).shape == (4, 4, 3)
    with pytest.raises(T2RError, match="Resize in a preprocessor"):
        decode_second_crop(create_jpeg(), create_jpeg(16, 16))


def test_max_bad_records_skips_only_bad_records(directory_with_four_bad_records, options):
    generator = DefaultRecordInputGenerator(
        directory_with_four_bad_records, 4, max_bad_records=4, **options
    )
    assert read_features(generator, SPECS).id.tolist() == sorted(set(range(20)) - {11, 12, 15, 19})
    assert len(generator.skipped_records) == 4


def test_max_bad_records_rejects_more_bad_records(directory_with_four_bad_records):
    with pytest.raises(T2RError, match="More than max_bad_records=3"):
        read_dataset(directory_with_four_bad_records, {"max_bad_records": 3})


def test_generator_rejects_misspelled_variable_length_feature(tmp_path, options):
    write_dataset(tmp_path, {})
    with pytest.raises(T2RError, match="has the feature 'joint'. Did you mean 'joints'"):
        read_dataset(tmp_path, options, specs={"joint": Spec([4], varlen_default_value=0.0)})
