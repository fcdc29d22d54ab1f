"""Tests of help, dispatch and the behavior of a real `t2r` process."""

import importlib.metadata
import re
import shlex

import pytest

from t2r.cli.main import COMMANDS, parse_command_line
from tests.cli.project import RUN_FLAGS, run_t2r, run_t2r_subprocess


@pytest.mark.parametrize("words", [["--help"], ["stats", "--help"]])
def test_help_imports_no_slow_library(words):
    result = run_t2r_subprocess(*words, python_flags=["-X", "importtime"])
    module_names = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.status == 0
    assert "t2r.cli.main" in module_names
    assert not module_names & {"tensorflow", "numpy", "pyarrow", "gin"}


def test_help_lists_commands_with_summaries():
    assert re.search(r"inspect +Show", run_t2r("--help").stdout)


def test_empty_command_line_prints_help_and_fails():
    assert run_t2r() == run_t2r("--help")._replace(status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_help_shows_example(name):
    assert COMMANDS[name].example in run_t2r("help", name).stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_command_example_parses(name):
    _, *words = shlex.split(COMMANDS[name].example)
    assert parse_command_line(words).command.name == name


def test_version_matches_distribution():
    assert run_t2r("--version") == (0, f"t2r {importlib.metadata.version('t2r')}\n", "")


def test_unknown_command_suggests_closest_name():
    result = run_t2r("trian")
    assert result.status == 2
    assert "Did you mean 'train'?" in result.stderr


def test_json_flag_separates_result_from_progress(project):
    result = run_t2r_subprocess("train", *RUN_FLAGS, "--json")
    assert result.parse_json()["eval"]["eval"]["loss"] < 1e-3
    first_words = {line.split()[0] for line in result.stderr.splitlines() if line}
    assert first_words <= {"Training", "Training:", "Holding", "Cached", "XLA", "Step"}
    assert "200/200" in result.stderr
    assert " steps/s, loss=" in result.stderr


def test_debug_flag_shows_traceback(project):
    assert "Traceback" in run_t2r_subprocess("eval", *RUN_FLAGS, "--debug").stderr
