"""Fixtures that create a user's project and run commands on it in this process."""

import sys

import pytest

from tests.cli.project import create_project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A new project, whose directory is the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return create_project(tmp_path)


@pytest.fixture(scope="session")
def trained_project(tmp_path_factory):
    """A project after `t2r train` has written `run`, and the JSON output of that command."""
    directory = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        monkeypatch.setattr(sys, "path", list(sys.path))
        project = create_project(directory)
        return project, project.train_model("--json").parse_json()


@pytest.fixture
def training_result(trained_project, monkeypatch):
    """The JSON output of `trained_project`, whose directory is the working directory."""
    project, result = trained_project
    monkeypatch.chdir(project.directory)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return result
