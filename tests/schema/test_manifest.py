import dataclasses
import json

import pytest

from t2r.errors import T2RError
from t2r.schema.manifest import MANIFEST, Manifest, find_exports
from t2r.schema.spec import ArraySpec

SPECS = {"x": ArraySpec((2, 3), window=(-1, 0))}
EXAMPLE_MANIFEST = Manifest(7, SPECS, {"x": "x"}, outputs=SPECS)


def test_read_inverts_write(tmp_path):
    EXAMPLE_MANIFEST.write(tmp_path)
    assert Manifest.read(tmp_path) == EXAMPLE_MANIFEST


def test_write_stores_specs_as_plain_fields(tmp_path):
    EXAMPLE_MANIFEST.write(tmp_path)
    stored_spec = json.loads((tmp_path / MANIFEST).read_text())["features"]["x"]
    assert stored_spec == SPECS["x"].to_dict() | {"shape": [2, 3], "window": [-1, 0]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "newer version"),
        ({"step": "7"}, "step has the invalid type str"),
        ({"outputs": {}}, "outputs is empty"),
        ({"input_names": {}}, "input_names must have"),
        ({"policy": {"execute_steps": 1.5}}, "execute_steps must be an integer"),
        ({"policy": {"dataset": {"renames": [{"x": "y"}]}}}, "rename of 'x' must be a list"),
        ({"labels": {"y": ArraySpec((-1,))}}, "'y' has the invalid shape"),
        ({"labels": {"y": ArraySpec((2**31,))}}, "too large"),
        ({"labels": {"y": ArraySpec((3,), window=(0, 1))}}, "does not match its shape"),
        ({"labels": {"y": ArraySpec((), "variant")}}, "unsupported dtype variant"),
    ],
)
def test_read_rejects_invalid_field(tmp_path, changes, message):
    dataclasses.replace(EXAMPLE_MANIFEST, **changes).write(tmp_path)
    with pytest.raises(T2RError, match=message):
        Manifest.read(tmp_path)


def test_find_exports_sorts_exports_of_run_by_step(tmp_path):
    for name in ("10", "9", "unfinished"):
        (tmp_path / "export/latest" / name).mkdir(parents=True)
    assert [path.name for path in find_exports(tmp_path)] == ["9", "10"]
