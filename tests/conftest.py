import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gin
import hypothesis
import pytest

# It registers train_eval_model with gin, and enables oneDNN before TensorFlow is imported.
import t2r.training  # noqa: F401

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=5000
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Exports take seconds, so only tests marked `exports` get any. Their fixtures are included."""
    gin.clear_config()
    if not item.get_closest_marker("exports"):
        gin.bind_parameter("train_eval_model.export", False)


@pytest.fixture(autouse=True)
def _skip_curves(request, monkeypatch):
    """Plotting takes longer than most tests' training, so only the tests marked `plots` do it."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("t2r.training.trainer.plot_metrics", lambda rows, path: None)


def pytest_collection_finish():
    gc.freeze()  # The imports leave a million objects, which each collection would traverse.


@pytest.fixture(autouse=True, scope="module")
def _collect_garbage():
    """Frees the module's models and traced functions, which reference cycles keep alive."""
    yield
    gc.collect()
