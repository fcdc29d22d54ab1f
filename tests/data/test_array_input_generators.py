import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import ArrayInputGenerator, DefaultConstantInputGenerator, DefaultRandomInputGenerator
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.models import create_noop_preprocessor, read_features

SPECS = {
    "image": Spec((4, 4, 3), tf.uint8, data_format="png"),
    "steps": Spec((2,), is_sequence=True),
    "force": Spec((), is_optional=True),
}


def read_random_features(seed):
    generator = DefaultRandomInputGenerator(5, sequence_length=4)
    return read_features(generator, SPECS, ModeKeys.TRAIN, 2, seed=seed)


@pytest.fixture(scope="module")
def random_features():
    return read_random_features(seed=0)


def test_random_generator_uses_sequence_length(random_features):
    assert random_features.steps.shape == (10, 4, 2)
    assert random_features.steps_length.tolist() == [4] * 10


def test_random_generator_depends_only_on_seed(random_features):
    assert np.array_equal(read_random_features(seed=0).image, random_features.image)
    assert not np.array_equal(read_random_features(seed=1).image, random_features.image)


def test_random_generator_omits_labels_in_predict_mode():
    preprocessor = create_noop_preprocessor(SPECS, SPECS)
    dataset = DefaultRandomInputGenerator(2).create_dataset(preprocessor, ModeKeys.PREDICT)
    assert next(iter(dataset))[1] is None


def test_constant_generator_pass_has_100_batches():
    features = read_features(DefaultConstantInputGenerator(7, batch_size=2), SPECS)
    np.testing.assert_array_equal(features.image, np.full((200, 4, 4, 3), 7))


def test_array_generator_converts_to_spec_dtypes():
    generator = ArrayInputGenerator({"arm": {"q": np.ones((3, 1))}, "id": [1, 2, 3]}, None, 2)
    features = read_features(generator, {"arm/q": Spec([1]), "id": Spec([], tf.uint8)})
    assert features.arm.q.dtype == np.float32
    assert features.id.tolist() == [1, 2, 3]


def test_array_generator_marks_omitted_optional_as_absent():
    generator = ArrayInputGenerator({"x": [1, 2, 3]})
    features = read_features(generator, {"x": Spec([]), "force": SPECS["force"]})
    assert features.force_present.tolist() == [False] * 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": [1.5], "b": [1]}, "features/a: expected uint8, found float64"),
        ({"a": [256], "b": [1]}, "features/a: expected uint8, found the value 256"),
        ({"a": [1, 2], "b": [1]}, "batch size"),
        ({"a": [1], "bb": [1]}, "features/b: .*features/bb"),
        ({"a": [], "b": []}, "no examples"),
    ],
)
def test_array_generator_rejects_invalid_arrays(arrays, message):
    with pytest.raises(T2RError, match=message):
        read_features(ArrayInputGenerator(arrays), {"a": Spec([], tf.uint8), "b": Spec([])})
