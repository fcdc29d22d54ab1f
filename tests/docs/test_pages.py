"""The examples in the docs run, and their links resolve."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from t2r.cli.main import parse_command_line
from t2r.envs import run_rollouts
from t2r.policies import RegressionPolicy
from tests.docs import pages

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
TESTED_LANGUAGES = {"python", "sh", "gin"}


def format_page_id(page):
    return str(page.relative_to(ROOT))


def has_examples(page):
    blocks = pages.read_code_blocks(page)
    return any(block.is_runnable and block.language in TESTED_LANGUAGES for block in blocks)


def list_commands(page):
    """Returns the arguments of each `t2r` command in the page's shell blocks."""
    scripts = [block.text for block in pages.read_code_blocks(page) if block.language == "sh"]
    lines = "".join(scripts).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"t2r \w", line)]


def run_page(page, directory):
    """Uses a new process, because the examples register gin configurables."""
    command = [sys.executable, "-P", pages.__file__, page]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-4000:]


@pytest.fixture(scope="module")
def tutorial_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tutorial")
    run_page(TUTORIAL, directory)
    return directory


@pytest.mark.exhaustive
def test_tutorial_policy_reaches_stated_success_rate(tutorial_directory):
    policy = RegressionPolicy(tutorial_directory / "runs/reach")
    assert run_rollouts(policy, "t2r/Reach-v0", 100)["success"] > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "page", [page for page in PAGES if has_examples(page) and page != TUTORIAL], ids=format_page_id
)
def test_examples_run_in_tutorial_directory(page, tutorial_directory, tmp_path):
    run_page(page, shutil.copytree(tutorial_directory, tmp_path / "tutorial"))


@pytest.mark.parametrize("page", [*filter(list_commands, PAGES)], ids=format_page_id)
def test_commands_have_valid_flags_and_configs(page):
    for arguments in list_commands(page):
        assert parse_command_line(arguments).command
        for config in re.findall(r"configs/\w+\.gin", " ".join(arguments)):
            assert (ROOT / config).exists()


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_code_blocks_declare_language(page):
    """A block without a language would not be tested."""
    assert [block.text for block in pages.read_code_blocks(page) if not block.language] == []


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_links_resolve(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_source_paths_exist(page):
    paths = re.findall(r"`((?:t2r|tests)/[\w/]+(?:/|\.py))`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
