"""Keeps the gRPC servers of Beam's FnApiRunner on loopback. No other module uses private gRPC APIs.

Those servers have no authentication, and Beam has no option for the interface that they bind.
"""

from contextlib import AbstractContextManager

from grpc._server import _Server

from t2r.patching import patch_attribute


def bind_servers_to_loopback() -> AbstractContextManager[None]:
    """Returns a context in which gRPC servers bind localhost instead of all interfaces."""
    add_insecure_port = _Server.add_insecure_port

    def add_loopback_port(server: _Server, address: str) -> int:
        return add_insecure_port(server, address.replace("[::]", "localhost"))

    return patch_attribute(_Server, "add_insecure_port", add_loopback_port)
