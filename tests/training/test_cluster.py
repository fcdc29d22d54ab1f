import json

import pytest

from t2r import T2RError
from t2r.training.cluster import Cluster, read_cluster
from tests.training.helpers import create_tf_config

JOBS = {
    "worker": ["127.0.0.2:2", "127.0.0.3:3"],
    "chief": ["127.0.0.1:1"],
    "evaluator": ["[::1]:4"],
}
ADDRESSES = ("127.0.0.1:1", "127.0.0.2:2", "127.0.0.3:3")


@pytest.mark.parametrize(
    ("tf_config", "expected"),
    [
        *((text, Cluster()) for text in ("", " \n", "{}", '{"cluster": {}, "task": {}}')),
        (create_tf_config({"worker": ["127.0.0.1:1"]}, "worker"), Cluster()),
        (create_tf_config(JOBS, "chief"), Cluster(ADDRESSES, 0)),
        (create_tf_config(JOBS, "worker", "1"), Cluster(ADDRESSES, 2)),
        (create_tf_config(JOBS, "evaluator"), Cluster(is_evaluator=True)),
    ],
)
def test_read_cluster_parses_tf_config(monkeypatch, tf_config, expected):
    monkeypatch.setenv("TF_CONFIG", tf_config)
    assert read_cluster() == expected


@pytest.mark.parametrize(
    ("tf_config", "message"),
    [
        ("{'cluster': {}}", "must be JSON"),
        ("[]", "must be JSON"),
        (create_tf_config(JOBS, "ps"), "task type 'ps'"),
        (create_tf_config(JOBS, "worker", 2), "not in its cluster"),
        (json.dumps({"cluster": JOBS}), "not in its cluster"),
        (create_tf_config({"worker": "127.0.0.1:1"}, "worker"), "list of 'host:port'"),
        (create_tf_config({"worker": ["127.0.0.1:1"] * 2}, "worker"), "more than once"),
    ],
)
def test_read_cluster_rejects_invalid_tf_config(monkeypatch, tf_config, message):
    monkeypatch.setenv("TF_CONFIG", tf_config)
    with pytest.raises(T2RError, match=message):
        read_cluster()
