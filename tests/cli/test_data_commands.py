"""Tests of `t2r inspect`, `t2r check` and `t2r stats`, and of the protection of existing files."""

import json
from pathlib import Path

import pytest

from tests.cli.project import CONFIG_FLAG, RECORD_COUNT, run_t2r
from tests.fixtures.models import create_linear_data

pytestmark = pytest.mark.usefixtures("project")

LABEL_MEAN = pytest.approx(create_linear_data(RECORD_COUNT)[1].mean())


def test_inspect_reports_shapes_as_json():
    assert run_t2r("inspect", "data", "--json").parse_json()["features"]["x"]["shape"] == [3]


def test_inspect_prints_specs():
    assert "'x': ExtendedTensorSpec((3,), tf.float32)," in run_t2r("inspect", "data").stdout


def test_check_accepts_valid_config():
    assert run_t2r("check", CONFIG_FLAG).status == 0


def test_check_counts_bad_records(project):
    result = run_t2r("check", CONFIG_FLAG, *project.create_binding_flags(["NAME.size = 2"]))
    assert result.status == 1
    assert "50 examined, 50 bad" in result.stdout


def test_stats_describes_records():
    result = run_t2r("stats", "data", "--json").parse_json()
    assert result["statistics"]["y"]["mean"] == [LABEL_MEAN]


def test_stats_writes_statistics_of_config(project):
    bindings = ["NAME.preprocessor_cls = @Normalize", "Normalize.labels = True"]
    result = run_t2r(
        "stats", CONFIG_FLAG, "--output=s.json", *project.create_binding_flags(bindings)
    )
    assert "Normalize/features/x[2]" in result.stdout
    statistics = json.loads(Path("s.json").read_text())["statistics"]
    assert statistics["Normalize/labels/y"]["mean"] == [LABEL_MEAN]


def test_stats_does_not_overwrite_file_in_input_directory():
    Path("inputs").mkdir()
    records_path = Path("data").rename("inputs/data")
    content = records_path.read_bytes()
    result = run_t2r("stats", "inputs", "--output=inputs/data", "--overwrite")
    assert result.status == 1
    assert "not a statistics file" in result.stderr
    assert records_path.read_bytes() == content


@pytest.mark.parametrize(
    "command_line",
    [
        "inspect data --picture=photo.png",
        "rollout --export_dir=run --env=t2r/Pose-v0 --video=photo.png",
    ],
)
def test_command_keeps_existing_output_file(command_line):
    Path("photo.png").write_text("original")
    assert "pass --overwrite" in run_t2r(*command_line.split()).stderr
    assert Path("photo.png").read_text() == "original"


def test_inspect_replaces_plot_with_overwrite():
    Path("photo.png").write_text("original")
    assert run_t2r("inspect", "data", "--picture=photo.png", "--overwrite").status == 0
    assert Path("photo.png").read_bytes().startswith(b"\x89PNG")
