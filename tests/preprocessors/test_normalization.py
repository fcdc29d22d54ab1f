import functools
import json

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.data import ArrayInputGenerator, DefaultRecordInputGenerator, fit_statistics
from t2r.preprocessors import (
    ChainedPreprocessor,
    ImagePreprocessor,
    NoOpPreprocessor,
    Normalize,
    NumpyPreprocessor,
    TPUPreprocessorWrapper,
)
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import eval_model, train_eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    read_features,
    serialize_example,
    write_records,
)
from tests.preprocessors.sample_data import VALUES, fit_preprocessor, preprocess_values

NORMALIZE_WITH_LABELS = functools.partial(Normalize, labels=True)
PADDED_SPECS = {"x": Spec([2], varlen_default_value=-1.0), "optional": Spec([], is_optional=True)}


@pytest.fixture(scope="module")
def steps_by_method():
    methods = ("mean_std", "quantile")
    return {method: fit_preprocessor(Normalize, method=method) for method in methods}


def test_mean_std_standardizes_values(steps_by_method):
    outputs = preprocess_values(steps_by_method["mean_std"])
    np.testing.assert_allclose(outputs.mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(outputs.std(0), [1, 1, 0, 1], atol=1e-3)


def test_mean_std_only_shifts_constant_dimension(steps_by_method):
    outputs = preprocess_values(steps_by_method["mean_std"], VALUES[:1] + 0.5)
    assert outputs[0, 2] == pytest.approx(0.5)


def test_quantile_method_maps_quantiles_to_unit_range(steps_by_method):
    outputs = preprocess_values(steps_by_method["quantile"])
    actual = np.quantile(outputs[:, :2], [0.01, 0.99], 0)
    np.testing.assert_allclose(actual, [[-1, -1], [1, 1]], atol=0.03)


def test_quantile_method_uses_range_of_flat_dimensions(steps_by_method):
    outputs = preprocess_values(steps_by_method["quantile"])
    assert set(outputs[:, 2]) == {0}
    assert set(outputs[:, 3]) == {-1, 1}


@pytest.mark.parametrize("method", ["mean_std", "quantile"])
def test_inverse_restores_values(steps_by_method, method):
    step = steps_by_method[method]
    actual = step.inverse("features/x", preprocess_values(step))
    np.testing.assert_allclose(actual, VALUES, 1e-6, 1e-6)


@pytest.mark.parametrize("dtype", [tf.float32, tf.bfloat16])
def test_normalize_runs_before_bfloat16_cast(steps_by_method, dtype):
    outputs = preprocess_values(TPUPreprocessorWrapper(fit_preprocessor(Normalize, dtype)))
    assert outputs.dtype == tf.bfloat16.as_numpy_dtype
    expected = preprocess_values(steps_by_method["mean_std"])
    np.testing.assert_allclose(outputs.astype(np.float32), expected, 2**-8)


@pytest.fixture(scope="module")
def padded_generator(tmp_path_factory):
    records = [
        serialize_example(x=[float(index)] * (index % 3), optional=[5.0] * (index % 2))
        for index in range(60)
    ]
    path = write_records(tmp_path_factory.mktemp("padded") / "data", records)
    return DefaultRecordInputGenerator(path, eval_fraction=0.5)


@pytest.fixture(scope="module")
def padded_step(padded_generator):
    step = Normalize(lambda _: PADDED_SPECS)
    fit_statistics(step, padded_generator)
    return step


def test_statistics_exclude_padding_and_validation_records(padded_step, padded_generator):
    eval_values = read_features(padded_generator, PADDED_SPECS).x
    values = [index for index in range(60) for _ in range(index % 3) if index not in eval_values]
    assert padded_step.get_statistics("features/x").mean == pytest.approx([np.mean(values)])


def test_statistics_exclude_absent_values(padded_step):
    assert padded_step.get_statistics("features/optional").mean.tolist() == [5]


def test_normalize_preserves_padding(padded_step, padded_generator):
    features, _ = next(iter(padded_generator.create_dataset(padded_step, ModeKeys.EVAL)))
    assert set(features.x.numpy()[features.x_length.numpy() < 2, 1]) == {-1}


def test_postprocess_restores_units_of_previous_step():
    doubling_step = functools.partial(
        NumpyPreprocessor, function=lambda example: {key: 2 * example[key] for key in example}
    )
    preprocessor = LinearModel(preprocessor_cls=[doubling_step, NORMALIZE_WITH_LABELS]).preprocessor
    fit_statistics(preprocessor, create_linear_generator())
    _, y = create_linear_data()
    outputs = preprocessor.postprocess({"y": np.float32([[0], [1]]), "other": 7})
    np.testing.assert_allclose(outputs.y[:, 0], [2 * y.mean(), 2 * (y.mean() + y.std())], 1e-5)
    assert outputs.other == 7


def create_model(**options):
    return LinearModel(preprocessor_cls=NORMALIZE_WITH_LABELS, **options)


def read_statistics_text(model_dir):
    return (model_dir / "statistics.json").read_text()


@pytest.fixture(scope="module")
def resumed_run(tmp_path_factory):
    """The directory, initial statistics and final result of a run resumed on different data."""
    model_dir = tmp_path_factory.mktemp("run")
    train_eval_model(create_model(), create_linear_generator(), None, 2, model_dir=model_dir)
    initial_text = read_statistics_text(model_dir)
    generator = create_linear_generator(seed=1)
    result = train_eval_model(create_model(), generator, generator, 4, model_dir=model_dir)
    return model_dir, initial_text, result


def test_training_stores_statistics(resumed_run):
    _, initial_text, _ = resumed_run
    entry = json.loads(initial_text)["statistics"]["Normalize/labels/y"]
    assert entry["mean"] == [pytest.approx(create_linear_data()[1].mean())]


def test_resuming_keeps_statistics(resumed_run):
    model_dir, initial_text, _ = resumed_run
    assert read_statistics_text(model_dir) == initial_text


def test_evaluation_uses_stored_statistics(resumed_run):
    model_dir, _, training_result = resumed_run
    result = eval_model(create_model(), create_linear_generator(seed=1), model_dir)
    assert result["eval"] == training_result["eval"]


def test_warm_start_keeps_statistics(resumed_run, tmp_path):
    source_dir, initial_text, _ = resumed_run
    model = create_model(warm_start_from=source_dir)
    train_eval_model(model, create_linear_generator(seed=1), None, 1, model_dir=tmp_path)
    assert read_statistics_text(tmp_path) == initial_text


def test_statistics_file_replaces_fitting(resumed_run, tmp_path):
    source_dir, initial_text, _ = resumed_run
    options = {"model_dir": tmp_path, "statistics_file": source_dir / "statistics.json"}
    train_eval_model(create_model(), create_linear_generator(seed=1), None, 1, **options)
    assert read_statistics_text(tmp_path) == initial_text


def test_preprocess_raises_without_statistics():
    with pytest.raises(T2RError, match="no statistics for 'features/x'"):
        preprocess_values(Normalize(lambda _: {"x": Spec([4])}))


def test_constructor_rejects_unknown_key():
    with pytest.raises(T2RError, match="keys contains 'xx'.*Did you mean 'x'"):
        Normalize(lambda _: {"x": Spec([4])}, keys=["xx"])


def test_fitting_rejects_non_finite_values():
    generator = ArrayInputGenerator({"x": [1, np.nan]})
    with pytest.raises(T2RError, match="'features/x'.*(finite|NaN)"):
        fit_statistics(Normalize(lambda _: {"x": Spec([])}), generator)


class DoubleX(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        return features | {"x": 2 * features.x}, labels


def fit_mean(step_classes, directory, **other_features):
    """Returns the mean that a final Normalize gets for records with x = 1 and x = 3."""
    specs = {"x": Spec(1), "image": Spec((8, 8, 3))}
    chain = ChainedPreprocessor.from_factories(step_classes, lambda _: specs, lambda _: None)
    records = [serialize_example(x=x, **other_features) for x in (1.0, 3.0)]
    generator = DefaultRecordInputGenerator(write_records(directory / "data", records))
    return fit_statistics(chain, generator)["Normalize/features/x"]["mean"]


def test_fitting_does_not_read_unrelated_images(tmp_path):
    assert fit_mean([ImagePreprocessor, Normalize], tmp_path) == [2]


def test_fitting_reads_stored_images_for_custom_step(tmp_path):
    jpeg = tf.io.encode_jpeg(tf.zeros((8, 8, 3), tf.uint8)).numpy()
    assert fit_mean([ImagePreprocessor, DoubleX, Normalize], tmp_path, image=jpeg) == [4]
