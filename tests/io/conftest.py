"""Fixtures that run a test on the local disk and on an in-memory file system."""

import uuid

import pytest

from t2r.io import filesystem


@pytest.fixture(params=["local", "file", "memory"])
def root(request, tmp_path):
    """An empty directory, as a plain path or a URL."""
    directory = {
        "local": str(tmp_path),
        "file": f"file://{tmp_path}",
        "memory": f"memory://{uuid.uuid4().hex}",
    }[request.param]
    filesystem.make_directories(directory)
    yield directory
    filesystem.remove_path(directory)
