import keras
import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError, predictors
from t2r.checking import check_config
from t2r.layers.temporal_encoders import CausalAttentionEncoder, RecurrentEncoder
from t2r.models import BuiltModel, CTCModel
from t2r.models.core.identity import describe_model
from t2r.preprocessors import Normalize
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import find_devices, train_eval_model
from t2r.training.evaluation import Evaluator
from t2r.training.executors import create_executor
from tests.fixtures.sequences import create_bucketed_generator

FEATURE_SPECS = {"x": Spec([3], is_sequence=True, is_ragged=True)}
LABEL_SPECS = {"y": Spec([None], tf.int64, is_sparse=True)}
BLANK = 2


def create_model(network, feature_specs=FEATURE_SPECS, label_specs=LABEL_SPECS, **options):
    return CTCModel(network, feature_specs, label_specs, classes=2, **options)


def encode_alignments(alignments):
    return [np.eye(3, dtype=np.float32)[alignment] for alignment in alignments]


def create_examples(example_count=64):
    """Returns one-hot frames and labels. Each class has 2 or 3 frames, and then 2 blanks."""
    rng = np.random.default_rng(0)
    labels = [rng.integers(0, 2, length).tolist() for length in rng.integers(1, 5, example_count)]
    alignments = [
        np.concatenate([[index] * rng.integers(2, 4) + [BLANK, BLANK] for index in label])
        for label in labels
    ]
    return encode_alignments(alignments), labels


def create_padded_batch(padding_count):
    """Returns one example of 5 frames and 2 classes, with invalid values in its padding."""
    x = np.float32(np.random.default_rng(0).normal(size=(1, 5, 3)))
    x = np.pad(x, [(0, 0), (0, padding_count), (0, 0)], constant_values=np.nan)
    features = {"x": x, "x_length": np.int64([5])}
    labels = {"y": np.int64([[1, 0, *[7] * padding_count]]), "y_length": np.int64([2])}
    return tf.nest.map_structure(tf.constant, (features, labels))


@pytest.fixture(scope="module")
def evaluation_metrics():
    """The metrics of a model that decodes its input. The last label needs more frames."""
    model = create_model(keras.layers.Identity())
    built_model = BuiltModel(model)
    model.head.set_weights([10 * np.eye(3), np.zeros(3)])
    frames = encode_alignments([[0, 0, BLANK, 0, 1], [1, BLANK], [0, BLANK, BLANK], [1]])
    generator = create_bucketed_generator(frames, [[0, 0, 1], [0], [], [1, 1, 0]])
    return Evaluator(create_executor(find_devices(), built_model), generator)()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((lambda: CausalAttentionEncoder(16, 1, 2), 3), id="attention"),
        pytest.param(
            (lambda: RecurrentEncoder(16), 1), id="recurrent", marks=pytest.mark.exhaustive
        ),
    ],
)
def trained_run(request, tmp_path_factory):
    """The evaluation metrics and the predictor of a run."""
    create_network, beam_width = request.param
    model = create_model(
        create_network(),
        beam_width=beam_width,
        frames_per_step=2,
        preprocessor_cls=Normalize,
        create_optimizer_fn=lambda: keras.optimizers.Adam(0.03),
    )
    generator = create_bucketed_generator(*create_examples(), [20], 320)
    model_dir = tmp_path_factory.mktemp("run")
    result = train_eval_model(model, generator, generator, 150, model_dir=model_dir)
    return result["eval"]["eval"], predictors.load(model_dir)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("edit_distance", 1), ("label_error", 4 / 7), ("sequence_error", 0.75), ("labels_cut", 0.25)],
)
def test_evaluation_reports_metric(evaluation_metrics, name, expected):
    assert evaluation_metrics[name] == pytest.approx(expected)


def test_loss_is_finite_for_infeasible_label(evaluation_metrics):
    assert np.isfinite(evaluation_metrics["loss"])


@pytest.mark.parametrize(
    "create_network",
    [
        lambda: CausalAttentionEncoder(8, 1, 2),
        lambda: keras.layers.Bidirectional(keras.layers.GRU(4, return_sequences=True)),
    ],
    ids=["attention", "bidirectional"],
)
def test_loss_ignores_padding(create_network):
    built_model = BuiltModel(create_model(create_network(), frames_per_step=2))
    unpadded_loss, padded_loss = (
        float(built_model.compute_scores(batch, ModeKeys.EVAL).means["loss"])
        for batch in map(create_padded_batch, (0, 4))
    )
    assert padded_loss == pytest.approx(unpadded_loss, 1e-6)


@pytest.mark.exports
def test_training_reaches_zero_label_error(trained_run):
    metrics, _ = trained_run
    assert metrics["label_error"] == 0


@pytest.mark.exports
def test_export_contains_litert_model(trained_run):
    _, predictor = trained_run
    assert "crc32" in predictor.manifest.litert, predictor.manifest.litert


@pytest.mark.exports
def test_export_decodes_batch_of_unequal_lengths(trained_run):
    _, predictor = trained_run
    frames, labels = create_examples()
    outputs = predictor.predict({"x": frames[:6]})
    rows = zip(outputs["y"].tolist(), outputs["y_length"], strict=True)
    assert [row[:length] for row, length in rows] == labels[:6]


@pytest.mark.exports
def test_export_decodes_concatenation_of_two_sequences(trained_run):
    _, predictor = trained_run
    frames, labels = create_examples()
    outputs = predictor.predict({"x": np.concatenate(frames[:2])})
    assert outputs["y"][: outputs["y_length"]].tolist() == labels[0] + labels[1]


@pytest.mark.exhaustive
def test_recurrent_model_with_beam_search_passes_tpu_check():
    generator = create_bucketed_generator(*create_examples(), [10, 20], 160)
    model = create_model(RecurrentEncoder(8), beam_width=2)
    assert check_config(model, generator, generator, "tpu", 2).problems == []


def test_settings_do_not_depend_on_generated_metric_name():
    models = [BuiltModel(create_model(keras.layers.Identity())).model for _ in range(2)]
    assert describe_model(models[0]) == describe_model(models[1])


def test_build_rejects_fixed_length_label():
    with pytest.raises(T2RError, match="must be a required list of integers"):
        BuiltModel(create_model(keras.layers.Dense(4), label_specs={"y": Spec([3], tf.int64)}))


def test_build_rejects_network_that_changes_step_count():
    with pytest.raises(T2RError, match="an output for each step.*frames_per_step"):
        BuiltModel(create_model(keras.layers.Conv1D(4, 2, 2)))


def test_build_rejects_feature_without_time_axis():
    with pytest.raises(T2RError, match=r"each of \['x'\] to be a sequence"):
        BuiltModel(create_model(keras.layers.Dense(4), {"x": Spec([3])}))
