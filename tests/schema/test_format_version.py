import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.schema.format_version import require_supported_version


@pytest.mark.parametrize("version", [1, 2, np.array(2)])
def test_require_supported_version_accepts_current_and_older_versions(version):
    require_supported_version("run.json", version, 2)


def test_require_supported_version_rejects_newer_version():
    with pytest.raises(T2RError, match=r"run\.json .* newer version .* is 3, .* up to 2"):
        require_supported_version("run.json", 3, 2)


@pytest.mark.parametrize("version", [None, "two", [1], float("inf")])
def test_require_supported_version_rejects_non_integer(version):
    with pytest.raises(T2RError, match="format_version must be an integer"):
        require_supported_version("run.json", version, 2)
