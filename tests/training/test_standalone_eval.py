import zlib

import pytest

from t2r import T2RError
from t2r.data import DefaultRecordInputGenerator
from t2r.training import eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_generator,
    read_metrics,
    serialize_example,
    write_records,
)
from tests.training.helpers import (
    create_constant_generator,
    create_dropout_model,
    create_sgd_model,
    run_dropout_training,
    run_training,
)


def test_eval_model_follows_run_to_last_step(tmp_path, monkeypatch):
    """Training advances each time the evaluator waits."""
    step_counts = iter([4, 12])
    monkeypatch.setattr(
        "t2r.training.standalone_eval.sleep",
        lambda _: run_dropout_training(tmp_path, next(step_counts)),
    )
    eval_sets = {"follower": create_linear_generator()}
    eval_model(create_dropout_model(), eval_sets, tmp_path, follow=True, max_train_steps=12)
    actual, expected = (
        [(row["step"], row["loss"]) for row in read_metrics(tmp_path, "eval") if row["set"] == name]
        for name in ("follower", "eval")
    )
    assert actual == expected
    assert len(actual) == 3


def test_eval_model_skips_corrupt_checkpoint_when_following(exported_run, caplog):
    (exported_run / "checkpoints/ckpt-2.index").write_bytes(b"")
    eval_sets = {"follower": create_constant_generator()}
    eval_model(create_sgd_model(), eval_sets, exported_run, follow=True, max_train_steps=3)
    rows = read_metrics(exported_run, "eval")
    assert [row["step"] for row in rows if row["set"] == "follower"] == [1, 3]
    assert "Skipping a checkpoint" in caplog.text


def test_eval_model_raises_after_timeout_without_checkpoint(tmp_path):
    with pytest.raises(T2RError, match="No checkpoint appeared .* within 0 seconds"):
        eval_model(LinearModel(), create_linear_generator(), tmp_path, follow=True, timeout=0)


def test_eval_model_uses_same_holdout_as_training(tmp_path):
    records = [serialize_example(x=[float(index), 0.0, 0.0], y=0.0) for index in range(200)]
    path = write_records(tmp_path / "data", records)
    expected = sum(zlib.crc32(record) < 0.1 * 2**32 for record in records)
    generator = DefaultRecordInputGenerator(path)
    train_result = run_training(tmp_path / "run", 1, LinearModel(), generator, generator)
    eval_result = eval_model(LinearModel(), DefaultRecordInputGenerator(path), tmp_path / "run")
    for result in (train_result, eval_result):
        assert result["eval"]["eval"]["examples"] == expected
