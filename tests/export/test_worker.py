from pathlib import Path
from unittest import mock

import pytest

from t2r import T2RError
from t2r.export.litert_conversion import LiteRTSource
from t2r.export.saved_model_writer import PendingExport
from t2r.export.worker import ExportWorker
from t2r.processes import WorkerCrashError

EXPORT = PendingExport(Path("unused"), None, LiteRTSource())


@pytest.fixture
def process(monkeypatch):
    process = mock.Mock()
    monkeypatch.setattr("t2r.export.worker.WorkerProcess", lambda **options: process)
    return process


def test_complete_export_retries_without_litert_after_crash(process):
    process.call.side_effect = [WorkerCrashError("crash"), None]
    ExportWorker().complete_export(EXPORT)
    skip_reasons = [call.args[1].litert_source.skip_reason for call in process.call.mock_calls]
    assert skip_reasons == [None, "LiteRT or its converter crashed."]


def test_complete_export_raises_after_second_crash(process):
    process.call.side_effect = WorkerCrashError("crash")
    with pytest.raises(T2RError, match="crash"):
        ExportWorker().complete_export(EXPORT)
    assert process.call.call_count == 2
