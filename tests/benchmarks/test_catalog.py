"""Jobs name their functions as strings, so a rename would otherwise fail only when they run."""

import ast
from pathlib import Path

import pytest

from benchmarks import catalog


def list_function_names(module):
    path = Path(catalog.__file__).parent / f"{module.replace('.', '/')}.py"
    statements = ast.parse(path.read_text()).body  # Importing it would need the peer libraries.
    return {statement.name for statement in statements if isinstance(statement, ast.FunctionDef)}


@pytest.mark.parametrize("name", catalog.BENCHMARKS)
def test_job_functions_exist(name):
    benchmark = catalog.BENCHMARKS[name]
    for module, function, *_ in [benchmark.prepare, *benchmark.subjects.values()]:
        assert function in list_function_names(module)


@pytest.mark.parametrize(("unit", "expected"), [("steps/s", 4), ("seconds", 0.25)])
def test_speedup_is_above_one_if_t2r_is_better(unit, expected):
    assert catalog.Benchmark(unit, (), {}).compute_speedup(8, 2) == expected
