import keras
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from t2r import T2RError
from t2r.data import DefaultRandomInputGenerator
from t2r.models import RegressionModel
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import EarlyStopping, HistogramSummaries, ImageSummaries, ProfilerTrace
from tests.fixtures.models import create_linear_generator
from tests.training.helpers import create_sgd_model, run_training


def train_with_hooks(model_dir, hooks, model=None, generator=None):
    generator = generator or create_linear_generator()
    options = {"save_checkpoints_steps": 4, "log_every_steps": 2, "eval_steps": 1}
    return run_training(model_dir, 20, model, generator, generator, hooks=hooks, **options)


def read_summary_tags(events_directory):
    return set(EventAccumulator(str(events_directory)).Reload().Tags()["tensors"])


@pytest.fixture(scope="module")
def summary_run(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("summaries")
    specs = {"image": Spec((4, 4, 3), tf.uint8)}, {"depth": Spec((4, 4, 1))}
    model = RegressionModel(keras.Sequential([layers.Rescaling(1 / 255), layers.Dense(1)]), *specs)
    hooks = [ImageSummaries(), HistogramSummaries()]
    train_with_hooks(model_dir, hooks, model, DefaultRandomInputGenerator(2))
    return model_dir


def test_early_stopping_stops_at_same_step_after_restart(tmp_path):
    for _ in range(2):
        result = train_with_hooks(tmp_path, [EarlyStopping(patience=2)], create_sgd_model(0.0))
        assert result["step"] == 12


def test_early_stopping_continues_while_loss_improves(tmp_path):
    assert train_with_hooks(tmp_path, [EarlyStopping(patience=1)])["step"] == 20


def test_early_stopping_rejects_unknown_metric(tmp_path):
    with pytest.raises(T2RError, match="No evaluation reports 'los'. Did you mean 'loss'"):
        train_with_hooks(tmp_path, [EarlyStopping("min los")])


def test_image_summaries_writes_features_labels_and_outputs(summary_run):
    expected = {"features/image", "labels/depth", "outputs/depth"}
    assert read_summary_tags(summary_run / "events/eval") == expected


def test_histogram_summaries_writes_trainable_variables(summary_run):
    assert read_summary_tags(summary_run / "events/train") == {"network/1/kernel", "network/1/bias"}


def test_profiler_trace_records_step_range(tmp_path):
    hook_steps = []
    train_with_hooks(tmp_path, [ProfilerTrace(3, 7), lambda run: hook_steps.append(run.step)])
    assert hook_steps[:6] == [2, 3, 4, 6, 7, 8]
    (trace_path,) = (tmp_path / "events/train").glob("plugins/profile/*/*.xplane.pb")
    assert trace_path.stat().st_size > 1000
