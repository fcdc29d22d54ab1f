import functools
import os
import traceback

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import ArrayInputGenerator
from t2r.preprocessors import NumpyPreprocessor
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import LinearModel, create_linear_generator

ANGLES = np.linspace(0, 3, 12, dtype=np.float32)


def create_preprocessor(function, workers=0):
    specs = {"point": Spec([2]), "pid": Spec([], tf.int64)}
    return NumpyPreprocessor(lambda _: specs, None, function, {"angle": Spec([])}, workers=workers)


def create_dataset(workers, mode):
    def convert_to_point(example, mode, rng):
        angle = example["angle"] + (rng.normal() if mode == "train" else 0)
        return {"point": [np.cos(angle), np.sin(angle)], "pid": os.getpid()}

    generator = ArrayInputGenerator({"angle": ANGLES}, batch_size=2)
    return generator.create_dataset(create_preprocessor(convert_to_point, workers), mode).take(6)


def read_feature(dataset, key):
    return np.concatenate([features[key] for features, _ in dataset])


@pytest.fixture(scope="module")
def worker_dataset():
    return create_dataset(2, ModeKeys.TRAIN)


def test_function_is_applied_to_each_example():
    points = read_feature(create_dataset(0, ModeKeys.EVAL), "point")
    np.testing.assert_allclose(points, np.c_[np.cos(ANGLES), np.sin(ANGLES)], atol=1e-6)


def test_outputs_have_static_shapes(worker_dataset):
    assert worker_dataset.element_spec[0].point.shape[1:] == [2]


def test_workers_preserve_order_and_random_draws(worker_dataset):
    expected = read_feature(create_dataset(0, ModeKeys.TRAIN), "point")
    assert len(np.unique(expected, axis=0)) == len(ANGLES)
    np.testing.assert_array_equal(read_feature(worker_dataset, "point"), expected)


def test_workers_are_other_processes(worker_dataset):
    assert os.getpid() not in read_feature(worker_dataset, "pid")


@pytest.mark.parametrize("workers", [0, 1])
def test_exception_keeps_type_and_source_line(tmp_path, workers):
    def read_invalid_index(example):
        return example["x"][7]

    factory = functools.partial(NumpyPreprocessor, function=read_invalid_index, workers=workers)
    with pytest.raises(IndexError) as error:
        train_eval_model(
            LinearModel(preprocessor_cls=factory), create_linear_generator(), model_dir=tmp_path
        )
    assert 'return example["x"][7]' in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"point": [1, 2, 3], "pid": 1}, r"point: .*float32 \(batch, 2\).*float32 \(1, 3\)"),
        ({"point": [1, 2]}, r"pid: .*int64 \(batch"),
        ({"point": [1, 2], "pid": 0.5}, "'pid'.*int64.*float64"),
        (None, "must return a dict"),
    ],
)
def test_invalid_result_is_rejected(result, message):
    preprocessor = create_preprocessor(lambda _: result)
    with pytest.raises(T2RError, match=message):
        preprocessor.preprocess({"angle": ANGLES[:1]}, None, ModeKeys.PREDICT)
