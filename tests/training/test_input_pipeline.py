import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from t2r import T2RError
from t2r.data import DefaultRecordInputGenerator
from t2r.models import BuiltModel
from t2r.preprocessors import NoOpPreprocessor, Normalize
from tests.fixtures.models import (
    LinearModel,
    assert_same_state,
    create_mlp,
    create_sgd_fn,
    read_checkpoint_arrays,
    serialize_example,
    write_records,
)
from tests.fixtures.sequences import (
    create_bucketed_generator,
    create_sequence_model,
    create_sequences,
)
from tests.training.helpers import run_training


class NoisePreprocessor(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        features.x += tf.random.stateless_normal(tf.shape(features.x), self.next_seed())
        return features, labels


def run_bucketed_training(model_dir, **options):
    model = create_sequence_model(create_optimizer_fn=create_sgd_fn(momentum=0.9))
    generator = create_bucketed_generator(*create_sequences())
    return run_training(model_dir, 9, model, generator, generator, **options)


@pytest.fixture(scope="module")
def bucketed_run(tmp_path_factory):
    """The directory and the result of `run_bucketed_training` on one device."""
    model_dir = tmp_path_factory.mktemp("bucketed")
    return model_dir, run_bucketed_training(model_dir)


def test_bucketed_training_matches_gradient_descent_on_unpadded_frames(bucketed_run):
    model = create_sequence_model()
    BuiltModel(model)
    weights = np.concatenate([np.ravel(weight) for weight in model.network.get_weights()])
    velocity = 0
    generator = create_bucketed_generator(*create_sequences())
    for features, labels in generator.create_dataset(model.preprocessor, "train").take(9):
        gradients = []
        for x, y, length in zip(features.x, labels.y, features.x_length, strict=True):
            x = np.c_[x[:length], np.ones(length)]
            gradients.append(2 * (x @ weights - y[:length, 0].numpy()) @ x / len(x))
        velocity = 0.9 * velocity - 0.1 * np.mean(gradients, 0)
        weights = weights + velocity
    arrays = read_checkpoint_arrays(bucketed_run[0])
    actual = np.append(arrays["model/network/kernel"], arrays["model/network/bias"])
    np.testing.assert_allclose(actual, weights, atol=1e-5)


def test_bucketed_training_is_invariant_to_replicas_and_accumulation(tmp_path, bucketed_run):
    model_dir, expected = bucketed_run
    actual = run_bucketed_training(tmp_path, num_replicas=2, gradient_accumulation_steps=2)
    assert_same_state(tmp_path, model_dir, 1e-5)
    assert actual["eval"]["eval"]["loss"] == pytest.approx(expected["eval"]["eval"]["loss"], 1e-5)


def test_bucketed_training_in_bfloat16_approximates_float32(tmp_path, bucketed_run):
    run_bucketed_training(tmp_path, precision="bfloat16", jit_compile=False)
    assert_same_state(tmp_path, bucketed_run[0], 0.05)


def test_bucketed_training_resumes_exactly_with_dropout_and_augmentation(tmp_path):
    for name, step_count in [("uninterrupted", 9), ("resumed", 4), ("resumed", 9)]:
        model = create_sequence_model(
            create_mlp(layers.Dropout(0.3)), preprocessor_cls=NoisePreprocessor
        )
        generator = create_bucketed_generator(*create_sequences(40, 20), chunk_overlap=2)
        run_training(tmp_path / name, step_count, model, generator, jit_compile=False)
    assert_same_state(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_bucketed_training_weights_sequences_equally_across_buckets(tmp_path):
    """The constant that minimizes the error on 16 zeros and 16 ones is 0.5."""
    x = [np.zeros((length, 2), np.float32) for length in [2] * 16 + [20] * 16]
    y = [np.full((len(sequence), 1), len(sequence) == 20, np.float32) for sequence in x]
    model = create_sequence_model(create_optimizer_fn=create_sgd_fn(0.01))
    run_training(
        tmp_path, 300, model, create_bucketed_generator(x, y, (2, 20), 80), jit_compile=False
    )
    assert read_checkpoint_arrays(tmp_path)["model/network/bias"] == pytest.approx([0.5], abs=0.03)


def test_bucketed_training_rejects_indivisible_batch_size(tmp_path):
    with pytest.raises(T2RError, match="is not divisible by 8 replicas.*batch_multiple"):
        run_bucketed_training(tmp_path, num_replicas=8)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_input_error_names_invalid_streamed_record(tmp_path, jit_compile):
    records = [
        serialize_example(x=[1.0] * (2 if index == 70 else 3), y=1.0) for index in range(100)
    ]
    path = write_records(tmp_path / "data", records)
    generator = DefaultRecordInputGenerator(path, 10, memory_budget_bytes=0)
    with pytest.raises(
        T2RError, match="data, record 70: feature 'x' .*2 float.*LinearModel declares"
    ):
        run_training(tmp_path / "run", 20, generator=generator, jit_compile=jit_compile)


@pytest.mark.parametrize(
    "options", [{}, {"preprocessor_cls": Normalize}], ids=["step", "statistics"]
)
def test_input_error_names_record_with_nan(tmp_path, options):
    records = [
        serialize_example(x=[1.0, np.nan if index == 7 else 0.0, 2.0], y=1.0) for index in range(9)
    ]
    generator = DefaultRecordInputGenerator(write_records(tmp_path / "data", records), 3)
    with pytest.raises(T2RError, match="data, record 7: feature 'x' .*not finite"):
        run_training(tmp_path / "run", 1000, LinearModel(**options), generator)
