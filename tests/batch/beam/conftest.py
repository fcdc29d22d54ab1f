"""Fixtures for tests on Beam's FnApiRunner, which works offline."""

from pathlib import Path

import pytest

from t2r.batch.beam import BeamRunner
from tests.batch.fakes import TWO_WORKER_FLAGS, write_file


@pytest.fixture(autouse=True)
def input_table(working_directory, monkeypatch):
    """`in.csv` with 400 rows, of which every 50th has an empty cell."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    rows = (f"{index},{index / 7},1,{'' if index % 50 == 9 else -index}\n" for index in range(400))
    write_file("in.csv", "id,x0,x1,x2\n" + "".join(rows))


@pytest.fixture
def two_worker_runner():
    return BeamRunner(TWO_WORKER_FLAGS)
