import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from t2r.cli.config import Config
from t2r.data import DefaultRecordInputGenerator
from t2r.errors import T2RError
from t2r.reference.digit_strings import DigitStringModel, compose_digit_strings
from t2r.training import train_eval_model
from tests.fixtures.models import serialize_example, write_records
from tests.fixtures.shared_data import SHARED, needs_shared


def create_digit_record(digit):
    """Returns a record of a rectangle that is 4 pixels wide and `digit + 8` pixels high."""
    image = np.zeros((28, 28))
    image[4 : 12 + digit, 10:14] = 255
    return serialize_example(image_floats=image.ravel().tolist(), image_class=digit)


def test_held_out_and_training_digits_are_disjoint(tmp_path):
    source = write_records(tmp_path / "digits", list(map(create_digit_record, range(10))) * 2)
    digits_by_split = []
    for held_out in (False, True):
        strings = compose_digit_strings(source, tmp_path, held_out, 90)
        generator = DefaultRecordInputGenerator(strings, 90)
        ((features, labels),) = generator.read_one_pass(DigitStringModel(None).preprocessor, "eval")
        assert set(labels.digits_length.numpy()) == set(range(1, 9))
        digits = tf.RaggedTensor.from_tensor(labels.digits, labels.digits_length).values.numpy()
        digits_by_split.append(set(digits))
    assert not digits_by_split[0] & digits_by_split[1]
    heights = np.count_nonzero(features.columns, -1)
    np.testing.assert_array_equal(heights[heights > 0], np.repeat(digits + 8, 4))


def test_classes_above_nine_are_rejected(tmp_path):
    source = write_records(tmp_path / "letters", list(map(create_digit_record, range(10, 16))))
    with pytest.raises(T2RError, match="classes 0 to 9"):
        compose_digit_strings(source, tmp_path)


@needs_shared
@pytest.mark.exhaustive
def test_config_reaches_low_label_error(tmp_path):
    bindings = [
        f'DATA = "{SHARED}/data/tfx/mnist.tfrecord"',
        "STEPS = 250",
        "train/compose_digit_strings.strings = 2000",
        "eval/compose_digit_strings.strings = 96",
        "BucketedInputGenerator.lengths = [280]",
        "BucketedInputGenerator.frames_per_batch = 4480",
        "CausalAttentionEncoder.blocks = 1",
    ]
    Config(["configs/digit_strings.gin"], bindings, str(tmp_path))
    assert train_eval_model()["eval"]["eval"]["label_error"] < 0.25
    assert Image.open(tmp_path / "readings.png").width == 900
