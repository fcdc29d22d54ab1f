"""Tests of child processes."""

import concurrent.futures
import importlib
import os
import select
import subprocess
import sys
import time

import pytest

from t2r.errors import T2RError
from t2r.processes import WorkerCrashError, WorkerPool, WorkerProcess

TIMEOUT_SECONDS = 60


@pytest.fixture(scope="module")
def worker():
    process = WorkerProcess(preload_module="colorsys")
    yield process
    process.close()


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "user_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_call_runs_closure_with_arguments(worker):
    offset = 3
    assert worker.call(lambda x, scale: x * scale + offset, 2, scale=5) == 13


def test_worker_preloads_module(worker):
    assert worker.call(lambda: "colorsys" in sys.modules)


def test_background_worker_hides_accelerators(worker):
    assert worker.call(os.getenv, "CUDA_VISIBLE_DEVICES") == "-1"


def test_call_raises_exception_with_child_traceback(worker):
    with pytest.raises(ZeroDivisionError) as error:
        worker.call(lambda: 1 / 0)
    assert "in <lambda>" in str(error.value.__cause__)


def test_call_keeps_message_of_exception_that_cannot_be_unpickled(worker):
    class RowError(T2RError):
        def __init__(self, path, index):
            super().__init__(f"{path}, row {index}")

    def raise_row_error():
        raise RowError("a.csv", 3)

    with pytest.raises(T2RError, match="a.csv, row 3"):
        worker.call(raise_row_error)


def test_call_reports_status_and_last_output_of_crash():
    process = WorkerProcess()
    with pytest.raises(WorkerCrashError, match="status 3.*out of memory"):
        process.call(lambda: (os.write(2, b"starting\nout of memory\n"), os._exit(3)))
    assert not process.is_running()


def test_close_kills_worker_during_call():
    process = WorkerProcess()
    process.submit(time.sleep, TIMEOUT_SECONDS)
    assert not process.has_result()
    process.close()
    assert not process.is_running()


def test_worker_inherits_sys_path(user_module):
    assert WorkerProcess().call(lambda: importlib.import_module("user_module").VALUE) == 7


def test_isolated_worker_cannot_import_user_module(user_module):
    with pytest.raises(ModuleNotFoundError, match="user_module"):
        WorkerProcess(isolated=True).call(importlib.import_module, "user_module")


def test_worker_does_not_rerun_main_script(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "from t2r.processes import WorkerProcess\n"
        "print('main', flush=True)\n"
        "WorkerProcess(background=False).call(lambda: print('child'))\n"
    )
    output = subprocess.check_output([sys.executable, script], timeout=TIMEOUT_SECONDS)
    assert output.split() == [b"main", b"child"]


def test_busy_worker_exits_when_parent_is_killed():
    code = (
        "import time; from t2r.processes import WorkerProcess\n"
        "WorkerProcess(background=False).call(lambda: (print('busy', flush=True), time.sleep(90)))"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.kill()
        # The worker shares the pipe, so the end of file means that it has exited too.
        assert select.select([parent.stdout], [], [], TIMEOUT_SECONDS)[0]
        assert parent.stdout.read() == b""


def test_pool_returns_each_result_to_its_thread():
    pool = WorkerPool(2)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: pool.call(lambda: (x * x, os.getpid())), range(12)))
    squares, process_ids = zip(*results, strict=True)
    assert squares == tuple(x * x for x in range(12))
    assert len(set(process_ids) - {os.getpid()}) == 2
