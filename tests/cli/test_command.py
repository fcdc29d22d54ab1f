"""Tests of the forms of flags that `CommandParser` accepts."""

import pytest

from t2r.cli.main import parse_command_line
from tests.cli.project import run_t2r

ROLLOUT = "rollout --export_dir=run --env=Fake-v0"
PREDICT = "predict --export_dir=run --input=a.csv --output=b.jsonl"


@pytest.mark.parametrize(
    ("command_line", "name", "expected"),
    [
        ("train", "json", False),
        ("train --json", "json", True),
        ("--json train", "json", True),
        ("train --json=True", "json", True),
        ("train --json --json=0", "json", False),
        (ROLLOUT, "check_seeding", True),
        (f"{ROLLOUT} --nocheck_seeding", "check_seeding", False),
        (f"{ROLLOUT} --check_seeding=false", "check_seeding", False),
        (f'{ROLLOUT} --env_kwargs={{"size":2}}', "env_kwargs", {"size": 2}),
        ("collect --env=Fake-v0 --output=a --noise 0.5", "noise", 0.5),
        ("train --model_dir eval", "model_dir", "eval"),
        ("train --gin_configs=a,b --gin_configs c", "gin_configs", ["a,b", "c"]),
        ("train --gin_bindings a=1 --gin_bindings=b=[2,3]", "gin_bindings", ["a=1", "b=[2,3]"]),
        ("inspect a --json b --max_records 3 c", "paths", ["a", "b", "c"]),
        (f'{PREDICT} --passthrough=id,"a,b"', "passthrough", ["id", "a,b"]),
        (f"{PREDICT} --columns=x=a,b --columns=y=", "columns", [("x", ["a", "b"]), ("y", [])]),
    ],
)
def test_parser_accepts_flag_form(command_line, name, expected):
    assert getattr(parse_command_line(command_line.split()), name) == expected


def test_parser_separates_beam_flags_from_paths():
    words = ["stats", "--workers", "2", "a", "--runner", "Fake", '--labels={"k": 1}', "--streaming"]
    arguments = parse_command_line(words)
    assert arguments.paths == ["a"]
    assert arguments.beam_flags == [
        "--runner=Fake",
        "--workers=2",
        '--labels={"k": 1}',
        "--streaming",
    ]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train --follow", "`t2r train` does not accept --follow"),
        ("train --model=run", "Did you mean --model_dir?"),
        ("train run", "no positional arguments, got: run"),
        ("train --json=maybe", "--json must be true or false"),
        ("inspect", "required: PATH"),
        ("inspect a --max_records=0", "at least 1, got '0'"),
        ("stats a --direct_num_workers=2", "does not accept --direct_num_workers"),
        ("convert --input=a", "required: --output"),
        ("convert --input=a --output=", "--output: the value must not be empty"),
        (f"{ROLLOUT} --env_kwargs=3", "expected a JSON object"),
        (f"{PREDICT} --columns=a,b", "expected FEATURE=COLUMN"),
    ],
)
def test_parser_rejects_invalid_command_line(command_line, message):
    result = run_t2r(*command_line.split())
    assert result.status == 2
    assert message in result.stderr
