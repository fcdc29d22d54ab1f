"""Tests of the patch that keeps gRPC servers on loopback."""

import concurrent.futures
import os

import grpc
import pytest
from grpc._server import _Server

from t2r.batch.beam.grpc_loopback import bind_servers_to_loopback
from t2r.batch.row_jobs import map_rows
from tests.batch.fakes import create_load_logging_model, read_json_lines


@pytest.fixture
def requested_addresses(monkeypatch):
    """The addresses that reach gRPC. Only those on loopback are bound."""
    addresses = []
    add_insecure_port = _Server.add_insecure_port

    def record_address(server, address):
        addresses.append(address)
        return add_insecure_port(server, address) if address.startswith("localhost:") else 0

    monkeypatch.setattr(_Server, "add_insecure_port", record_address)
    return addresses


@pytest.fixture
def server():
    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        grpc_server = grpc.server(executor)
        yield grpc_server
        grpc_server.stop(None)


def test_patch_replaces_wildcard_address(server, requested_addresses):
    with bind_servers_to_loopback():
        assert server.add_insecure_port("[::]:0") > 0
    assert requested_addresses == ["localhost:0"]


def test_patch_is_removed_at_exit():
    original_method = _Server.add_insecure_port
    with bind_servers_to_loopback():
        pass
    assert _Server.add_insecure_port is original_method


@pytest.mark.exhaustive
def test_workers_connect_on_loopback_and_load_model_once(two_worker_runner, requested_addresses):
    model = create_load_logging_model("loads")
    map_rows(model, "in.csv", "out.jsonl", "bad", batch_size=8, runner=two_worker_runner)
    assert set(requested_addresses) == {"localhost:0"}
    worker_ids = {row["pid"] for row in read_json_lines("out.jsonl")}
    assert len(worker_ids) == 2
    assert sorted(read_json_lines("loads")) == sorted([os.getpid(), *worker_ids])
