"""NumPy models whose results are easy to compute by hand, and helpers that run jobs on them."""

import functools
import json
import os
from pathlib import Path

import numpy as np

from t2r.batch.jobs import run_in_process
from t2r.batch.per_process import PerProcess
from t2r.batch.row_jobs import map_rows
from t2r.predictors.abstract_predictor import LoadedModel
from t2r.schema.manifest import Manifest
from t2r.schema.spec import ArraySpec
from tests.fixtures.models import create_linear_data

LINEAR_WEIGHTS = [[2], [-1], [0.5]]
TWO_WORKER_FLAGS = [
    "--runner=FnApiRunner",
    "--direct_num_workers",
    "2",
    "--direct_running_mode=multi_processing",
]
VECTOR_SPECS = {"x": ArraySpec((3,))}
# Lines 3, 6 and 7 are bad rows, and line 5 is blank.
CSV_WITH_BAD_ROWS = "id,x0,x1,x2\n007,1,2,3\nb,1,,3\nc,4,5,6\n\nd,1,2\ne,1,n/a,3\nf,.5,0,0\n"


class CountingRunner:
    """Runs jobs in this process, and records the number of sources of each."""

    def __init__(self):
        self.source_counts = []

    def __call__(self, job):
        self.source_counts.append(len(job.list_sources()))
        return run_in_process(job)


def create_numpy_model(function, specs=VECTOR_SPECS, output_specs=None):
    """`function` maps a dict of batched features and auxiliary arrays to a dict of outputs."""
    auxiliary_specs = _get_auxiliary_specs(specs)
    keys = [*specs, *auxiliary_specs]
    input_names = {key: key for key in keys}
    manifest = Manifest(0, specs, input_names, auxiliary_specs, outputs=output_specs or {})
    return PerProcess(
        lambda: LoadedModel(manifest, lambda arrays: function(dict(zip(keys, arrays, strict=True))))
    )


def create_sum_model():
    return create_numpy_model(
        lambda batch: {"y": batch["x"].sum(1)}, output_specs={"y": ArraySpec(())}
    )


def create_identity_model(specs):
    return create_numpy_model(dict, specs, specs | _get_auxiliary_specs(specs))


def create_load_logging_model(log_path):
    """Returns a model that appends its process id to `log_path` each time that it is loaded."""
    return PerProcess(functools.partial(_log_and_load_model, str(log_path)))


def normalize_inputs(rows):
    """Standardizes `rows` with the statistics of the `linear_run` fixture's training data."""
    x = create_linear_data()[0].astype(float)
    return (np.array(rows) - x.mean(0)) / x.std(0)


def write_file(path, content):
    """Writes bytes, text, or a list of rows as JSON Lines, and returns `path`."""
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def run_model(model, input_path, **options):
    """Returns the output rows and the errors by position, after checking the reported counts."""
    counts = map_rows(model, input_path, "out.jsonl", "errors.jsonl", overwrite=True, **options)
    rows = read_json_lines("out.jsonl")
    bad_rows = read_json_lines("errors.jsonl")
    assert (counts["rows_out"], counts["errors"]) == (len(rows), len(bad_rows))
    assert counts["rows_in"] == len(rows) + len(bad_rows)
    assert all(row["source"] == str(input_path) for row in bad_rows)
    return rows, {row["position"]: row["reason"] for row in bad_rows}


def _get_auxiliary_specs(specs):
    return {
        kind.build_key(key): auxiliary_spec
        for key, spec in specs.items()
        for kind, auxiliary_spec in spec.get_auxiliary_specs().items()
    }


def _log_and_load_model(log_path):
    with open(log_path, "a") as file:
        print(os.getpid(), file=file)
    model = create_numpy_model(lambda batch: {"pid": np.full(len(batch["x"]), os.getpid())})
    return model.get_value()
