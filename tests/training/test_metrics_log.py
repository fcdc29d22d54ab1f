import numpy as np

from t2r import ModeKeys
from t2r.training.metrics_log import MetricsLog, describe_row, serialize_json


def test_log_skips_truncated_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2, "lo')
    assert MetricsLog(tmp_path).rows == [{"step": 1}]


def test_discard_rows_after_rewrites_file(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n')
    MetricsLog(tmp_path).discard_rows_after(1)
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n'


def test_read_only_log_keeps_rows_in_memory(tmp_path):
    log = MetricsLog(tmp_path, is_writable=False)
    log.add_row(1, ModeKeys.EVAL, {"loss": 0.5}, "far")
    assert log.rows == [{"step": 1, "mode": "eval", "set": "far", "loss": 0.5}]
    assert not list(tmp_path.iterdir())


def test_describe_row_rounds_floats():
    row = {"step": 3, "mode": "eval", "set": "far", "loss": 1 / 3, "examples": 12345}
    assert describe_row(row) == "Step 3, far: loss 0.3333, examples 12345"


def test_json_serialization_replaces_non_finite_numbers_with_null():
    assert serialize_json({"values": [np.nan, -np.inf, 1.5]}) == '{"values": [null, null, 1.5]}'
