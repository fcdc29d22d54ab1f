"""Tests the exports of one training run, and the predictors that load them."""

import json
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from t2r import T2RError, predictors
from t2r.export import export_model
from t2r.export.saved_model_writer import SavedModelWriter
from t2r.predictors import (
    CheckpointPredictor,
    EnsemblePredictor,
    ExportedSavedModelPredictor,
    LiteRTPredictor,
)
from t2r.schema.manifest import MANIFEST
from t2r.specs import ExtendedTensorSpec
from t2r.training import train_eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    create_sgd_fn,
    normalize_all,
    read_checkpoint_arrays,
    serialize_example,
)

pytestmark = pytest.mark.exports
X, Y = create_linear_data()
EXPORT_PREDICTORS = [LiteRTPredictor, ExportedSavedModelPredictor]


def create_model():
    return LinearModel(
        preprocessor_cls=normalize_all,
        create_optimizer_fn=create_sgd_fn(0.05),
        weight_average_decay=0.9,
    )


def compute_expected_outputs(model_dir, step):
    """Applies normalization, the averaged weights and denormalization to X, in NumPy."""
    arrays = read_checkpoint_arrays(model_dir / f"checkpoints/ckpt-{step}")
    normalized_x = (X - X.mean(0)) / X.std(0)
    normalized_y = normalized_x @ arrays["average/net/kernel"] + arrays["average/net/bias"]
    return normalized_y * Y.std() + Y.mean()


def assert_predicts_step(predictor, model_dir, step):
    actual = predictor.predict({"x": X})["y"]
    np.testing.assert_allclose(actual, compute_expected_outputs(model_dir, step), atol=1e-4)


def publish_copy(source_directory, export_directory):
    temporary_directory = export_directory.with_name("temporary")
    shutil.copytree(source_directory, temporary_directory)
    return temporary_directory.rename(export_directory)


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    """A run with checkpoints at the steps 3, 6, 9 and 12. Its best step is 3."""
    directory = tmp_path_factory.mktemp("run")
    generator = create_linear_generator()
    train_eval_model(
        create_model(),
        generator,
        generator,
        max_train_steps=12,
        eval_steps=1,
        model_dir=directory,
        export=True,
        save_checkpoints_steps=3,
        keep_exports=2,
        best="max loss",
        hooks=[lambda run: run.is_checkpoint and run.export()],
    )
    return directory


@pytest.fixture(scope="module", params=["litert", "saved_model", "checkpoint"])
def predictor(request, model_dir):
    if request.param == "checkpoint":
        return CheckpointPredictor(create_model(), model_dir)
    if request.param == "litert":
        return LiteRTPredictor(model_dir)
    return ExportedSavedModelPredictor(model_dir)


@pytest.fixture(scope="module")
def saved_model(model_dir):
    return tf.saved_model.load(str(model_dir / "export/latest/12"))


def test_exporter_keeps_latest_and_best_exports(model_dir):
    paths = sorted(str(path.relative_to(model_dir)) for path in model_dir.glob("export/*/*"))
    assert paths == ["export/best/3", "export/latest/12", "export/latest/9"]


@pytest.mark.parametrize(("path", "step"), [(".", 12), ("export/best", 3), ("export/latest/9", 9)])
def test_load_returns_litert_predictor_for_highest_step(model_dir, path, step):
    predictor = predictors.load(model_dir / path)
    assert (type(predictor), predictor.global_step) == (LiteRTPredictor, step)
    assert_predicts_step(predictor, model_dir, step)


def test_manifest_contains_specs_and_gin_config(model_dir):
    manifest = json.loads((model_dir / "export/best/3" / MANIFEST).read_text())
    spec = ExtendedTensorSpec(**manifest["features"]["x"])
    assert spec.to_dict() == ExtendedTensorSpec([3]).to_dict()
    assert "train_eval_model.seed = 0" in manifest["gin_config"]


@pytest.mark.parametrize(
    ("x", "rows"),
    [
        pytest.param(X, slice(None), id="batch"),
        pytest.param(X[:1], slice(1), id="batch_of_one"),
        pytest.param(X[0], 0, id="unbatched"),
        pytest.param(X[0].astype(np.float64), 0, id="float64"),
        pytest.param(X[:3].tolist(), slice(3), id="list"),
        pytest.param(np.asfortranarray(X)[::2], slice(None, None, 2), id="strided"),
    ],
)
def test_predict_accepts_common_input_formats(predictor, model_dir, x, rows):
    expected = compute_expected_outputs(model_dir, 12)[rows]
    actual = predictor.predict({"x": x, "unrelated": "ignored"})["y"]
    assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"xs": X}, r"x.*float32 \(3,\).*'xs'"),
        ({"x": X[:, :2]}, r"\(3,\).*batch axis.*\(64, 2\)"),
        ({"x": np.array(1.0)}, r"\(3,\).* \(\)"),
        ({"x": X[:0]}, "empty"),
        ({"x": "text"}, "float32.*str"),
        (X, "dict"),
    ],
)
def test_predict_rejects_invalid_features(model_dir, features, message):
    with pytest.raises(T2RError, match=message):
        predictors.load(model_dir).predict(features)


def test_tensor_signature_runs_in_plain_tensorflow(model_dir, saved_model):
    outputs = saved_model.signatures["serving_default"](x=X)
    np.testing.assert_allclose(outputs["y"], compute_expected_outputs(model_dir, 12), atol=1e-4)


def test_record_signature_runs_in_plain_tensorflow(model_dir, saved_model):
    records = tf.constant([serialize_example(x=row) for row in X.tolist()])
    outputs = saved_model.signatures["from_records"](records=records)
    np.testing.assert_allclose(outputs["y"], compute_expected_outputs(model_dir, 12), atol=1e-4)


def test_warm_up_request_contains_only_zeros(model_dir):
    path = model_dir / "export/latest/12/assets.extra/tf_serving_warmup_requests"
    (request,) = tf.data.TFRecordDataset(str(path)).as_numpy_iterator()
    assert request[0] == 6 << 3 | 2  # The tag of PredictionLog.predict_log.
    assert b"serving_default" in request
    assert request.endswith(tf.io.serialize_tensor(tf.zeros((1, 3))).numpy())


def test_policy_imports_only_numpy_and_litert(model_dir):
    code = f"""
import sys
allowed_packages = {{*sys.stdlib_module_names, "t2r", "numpy", "ai_edge_litert"}}
default_finders = sys.meta_path
class RestrictedFinder:
    def find_spec(self, name, *args):
        if name[0] != "_" and name.split(".")[0] not in allowed_packages:
            return None
        specs = (finder.find_spec(name, *args) for finder in default_finders)
        return next(filter(None, specs), None)
sys.meta_path = [RestrictedFinder()]
from t2r.policies import RegressionPolicy
print(RegressionPolicy({str(model_dir)!r}).select_action({X[0].tolist()})[0])
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = compute_expected_outputs(model_dir, 12)[0, 0]
    assert float(process.stdout) == pytest.approx(expected, abs=1e-4)


def publish_corrupt_copy(source_directory, export_directory):
    publish_copy(source_directory, export_directory)
    for path in (export_directory / "model.tflite", *export_directory.glob("variables/*.data*")):
        path.write_bytes(bytes(path.stat().st_size))


@pytest.mark.parametrize("predictor_class", EXPORT_PREDICTORS)
def test_restore_keeps_model_if_export_is_corrupt(model_dir, tmp_path, predictor_class, caplog):
    publish_copy(model_dir / "export/best/3", tmp_path / "3")
    predictor = predictor_class(tmp_path)
    publish_corrupt_copy(model_dir / "export/latest/9", tmp_path / "9")
    assert (predictor.restore(), predictor.global_step) == (False, 3)
    assert str(tmp_path / "9") in str(predictor.last_error)
    assert "step 3" in caplog.text


@pytest.mark.parametrize("predictor_class", EXPORT_PREDICTORS)
def test_predictor_skips_corrupt_export_at_startup(model_dir, tmp_path, predictor_class):
    publish_copy(model_dir / "export/best/3", tmp_path / "3")
    publish_corrupt_copy(model_dir / "export/latest/9", tmp_path / "9")
    assert predictor_class(tmp_path).global_step == 3


@pytest.mark.parametrize("predictor_class", EXPORT_PREDICTORS)
def test_restore_is_atomic_for_concurrent_predictions(model_dir, tmp_path, predictor_class):
    publish_copy(model_dir / "export/best/3", tmp_path / "3")
    predictor = predictor_class(tmp_path)
    expected_outputs = {step: compute_expected_outputs(model_dir, step) for step in (3, 12)}
    matching_steps = set()  # For each prediction, the steps whose outputs it equals.
    stop_event = threading.Event()

    def predict_until_stopped(row_count):
        while not stop_event.is_set():
            actual = predictor.predict({"x": X[:row_count]})["y"]
            matching_steps.add(
                tuple(
                    step
                    for step, expected in expected_outputs.items()
                    if np.allclose(actual, expected[:row_count], atol=1e-4)
                )
            )

    def wait_for_step(step):
        deadline = time.monotonic() + 60
        while (step,) not in matching_steps and time.monotonic() < deadline:
            time.sleep(0.01)

    threads = [
        threading.Thread(target=predict_until_stopped, args=[row_count])
        for row_count in (1, 1, 5, 7)
    ]
    for thread in threads:
        thread.start()
    try:
        wait_for_step(3)
        assert not predictor.restore()
        publish_corrupt_copy(model_dir / "export/latest/9", tmp_path / "9")
        assert not predictor.restore()
        publish_copy(model_dir / "export/latest/12", tmp_path / "12")
        predictor.restore(background=True)
        wait_for_step(12)
        assert all(thread.is_alive() for thread in threads)
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()
    assert matching_steps == {(3,), (12,)}
    assert (predictor.global_step, predictor.last_error) == (12, None)


@pytest.mark.parametrize("predictor_class", EXPORT_PREDICTORS)
def test_restore_follows_symlink_and_replaced_export(model_dir, tmp_path, predictor_class):
    def assert_restores_step(step):
        assert (predictor.restore(), predictor.restore()) == (True, False)
        assert_predicts_step(predictor, model_dir, step)

    link = tmp_path / "current"
    link.symlink_to(model_dir / "export/latest/12")
    predictor = predictor_class(link)
    parent_directory = tmp_path / "exports"
    shutil.copytree(model_dir / "export/latest/9", parent_directory / "9")
    link.unlink()
    link.symlink_to(parent_directory)
    assert_restores_step(9)

    shutil.copytree(model_dir / "export/latest/12", parent_directory / "9", dirs_exist_ok=True)
    assert_restores_step(12)

    shutil.rmtree(parent_directory / "9")  # The run restarts, and has only reached step 3.
    shutil.copytree(model_dir / "export/best/3", parent_directory / "3")
    assert_restores_step(3)


def test_litert_predictor_rejects_latest_export_without_litert_model(model_dir, tmp_path):
    shutil.copytree(model_dir / "export/latest", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "12" / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | {"litert": {"absent_because": "x"}}))
    with pytest.raises(T2RError, match="12 has no LiteRT model"):
        LiteRTPredictor(tmp_path)


def test_checkpoint_predictor_restores_newer_checkpoint(model_dir, tmp_path):
    def copy_checkpoint(step):
        for path in model_dir.glob(f"checkpoints/ckpt-{step}.*"):
            shutil.copy(path, tmp_path)

    copy_checkpoint(3)
    predictor = CheckpointPredictor(create_model(), tmp_path)
    copy_checkpoint(12)
    assert (predictor.global_step, predictor.restore(), predictor.restore()) == (3, True, False)
    assert_predicts_step(predictor, model_dir, 12)


def test_ensemble_averages_member_outputs(model_dir):
    best_predictor = ExportedSavedModelPredictor(model_dir / "export/best")
    ensemble = EnsemblePredictor([model_dir, best_predictor])
    expected = np.stack([compute_expected_outputs(model_dir, step)[0] for step in (12, 3)])
    np.testing.assert_allclose(ensemble.predict_each({"x": X[0]})["y"], expected, atol=1e-4)
    np.testing.assert_allclose(ensemble.predict({"x": X[0]})["y"], expected.mean(0), atol=1e-4)


def test_export_model_exports_requested_checkpoint(model_dir, tmp_path):
    checkpoint = model_dir / "checkpoints/ckpt-6"
    path = export_model(create_model(), create_linear_generator(), model_dir, checkpoint, tmp_path)
    assert path == tmp_path / "6"
    assert_predicts_step(predictors.load(path), model_dir, 6)


def test_export_model_does_not_publish_if_verification_fails(model_dir, tmp_path, monkeypatch):
    write_export = SavedModelWriter.write_export

    def write_with_wrong_reference(*arguments):
        export = write_export(*arguments)
        export.reference.outputs["y"] += 0.1
        return export

    monkeypatch.setattr(SavedModelWriter, "write_export", write_with_wrong_reference)
    with pytest.raises(T2RError, match="SavedModel differs from the original model .* 'y'"):
        export_model(create_model(), create_linear_generator(), model_dir, export_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []
