import shutil

import pytest

from t2r import T2RError, predictors
from t2r.export import export_model
from t2r.training.run_directory import LaunchConfig
from tests.training.helpers import (
    create_constant_generator,
    create_sgd_model,
    predict_at_origin,
    run_constant_training,
    run_dropout_training,
    run_training,
)


def test_lock_rejects_second_trainer_until_released(tmp_path):
    with pytest.raises(T2RError, match="Another trainer is writing"):
        run_dropout_training(tmp_path, hooks=[lambda _: run_dropout_training(tmp_path)])
    assert run_dropout_training(tmp_path)["step"] == 12


def test_model_directory_rejects_url():
    with pytest.raises(T2RError, match="model_dir must be a local or mounted directory"):
        run_training("memory://run", 1)


@pytest.mark.parametrize("name", ["metrics.jsonl", "statistics.json", "export/latest/notes.txt"])
def test_new_run_does_not_overwrite_unrelated_file(name, tmp_path):
    path = tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("user data")
    with pytest.raises(T2RError, match=f"not a t2r run directory.*{name}"):
        run_constant_training(tmp_path, 1)
    assert path.read_text() == "user data"


@pytest.mark.parametrize(("step_count", "expected"), [(3, -1.75), (1, -1)])
def test_new_run_supersedes_exports_of_deleted_checkpoints(exported_run, step_count, expected):
    shutil.rmtree(exported_run / "checkpoints")
    generator = create_constant_generator(-2)
    result = run_constant_training(exported_run, step_count, generator=generator, export=True)
    assert (
        predict_at_origin(exported_run)
        == predict_at_origin(result["export"])
        == pytest.approx(expected)
    )
    (superseded_export,) = exported_run.glob("export/latest/superseded-3-*")
    assert predict_at_origin(superseded_export) == pytest.approx(1.75)
    with pytest.raises(T2RError, match="no export"):
        predictors.load(exported_run / "export/best")


def test_export_model_keeps_intact_export(exported_run):
    model_file = exported_run / "export/latest/3/model.tflite"
    inode = model_file.stat().st_ino
    export_model(create_sgd_model(), create_constant_generator(), exported_run)
    assert model_file.stat().st_ino == inode


def test_export_model_rewrites_corrupt_export(exported_run):
    (exported_run / "export/latest/3/model.tflite").write_bytes(b"corrupt")
    export_path = export_model(create_sgd_model(), create_constant_generator(), exported_run)
    assert predict_at_origin(export_path) == pytest.approx(1.75)


def test_finished_run_keeps_operative_config(exported_run):
    config = "train_eval_model.seed = 0  # Original."
    (exported_run / "operative_config.gin").write_text(config)
    run_constant_training(exported_run, 3, eval_label=1.5)
    assert (exported_run / "operative_config.gin").read_text() == config


def test_launch_file_of_newer_version_is_rejected(tmp_path):
    (tmp_path / "launch.json").write_text('{"format_version": 2}')
    with pytest.raises(T2RError, match="launch.json.*newer version"):
        LaunchConfig.read(tmp_path)
