"""oneDNN is enabled by default, and the user's own setting takes precedence."""

import os
import platform
import subprocess
import sys

import pytest
from tensorflow.python.util import _pywrap_util_port

from t2r import onednn
from t2r.training import train_eval_model
from tests.fixtures.models import LinearModel, create_linear_generator

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="oneDNN is enabled on x86-64 only."
)
VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
WARNING = "Import t2r before tensorflow"


def run_python(code, setting=None):
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    environment |= {VARIABLE: setting} if setting else {}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip()


def test_tensorflow_uses_onednn_when_t2r_is_imported_first():
    code = "import t2r; from tensorflow.python.util import _pywrap_util_port as port"
    assert run_python(f"{code}; print(port.IsMklEnabled())") == "True"


def test_user_setting_is_kept():
    assert run_python(f"import os, t2r; print(os.environ['{VARIABLE}'])", "0") == "0"


def test_environment_is_unchanged_once_tensorflow_is_imported(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    onednn.enable_onednn()
    assert VARIABLE not in os.environ


@pytest.mark.parametrize(
    ("setting", "is_enabled", "warns"),
    [(None, False, True), ("1", False, True), ("0", False, False), (None, True, False)],
)
def test_warning_is_logged_only_if_import_order_disabled_onednn(
    setting, is_enabled, warns, monkeypatch, caplog
):
    monkeypatch.delenv(VARIABLE, raising=False)
    if setting:
        monkeypatch.setenv(VARIABLE, setting)
    monkeypatch.setattr(_pywrap_util_port, "IsMklEnabled", lambda: is_enabled)
    onednn.warn_if_onednn_is_disabled()
    assert (WARNING in caplog.text) == warns


def test_trainer_logs_the_warning(monkeypatch, caplog, tmp_path):
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr(_pywrap_util_port, "IsMklEnabled", lambda: False)
    train_eval_model(LinearModel(), create_linear_generator(), None, 1, model_dir=tmp_path)
    assert WARNING in caplog.text
