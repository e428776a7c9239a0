"""transformers' OpenAI-compatible server, in front of one model's engine."""

import logging
import socket
import time
from typing import Any

import uvicorn

from opweld.hf.serving.endpoints import RECEIVE, endpoints
from opweld.hf.serving.served import Served
from opweld.hf.serving.server_internals import part

# The others load and unload models, or are for other kinds of model.
_ROUTES = {"/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health"}


class _Status:
    """What the routes ask for `/v1/models` and `/health`, under the names of each release."""

    def __init__(self, served: Served) -> None:
        self._served, self._created = served, int(time.time())

    def list_models(self) -> list[dict[str, Any]]:
        return [{"id": self._served.name, "object": "model", "created": self._created, "owned_by": "opweld"}]

    get_gen_models = list_models

    @property
    def is_dead(self) -> bool:
        return self._served.fatal_error is not None

    def is_cb_alive(self) -> bool:
        return not self.is_dead


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each token would wait for the last one's ACK.
    return listener


def server_for(served: Served) -> uvicorn.Server:
    """To be run on a socket from `listen`."""
    status = _Status(served)
    routes = part("build_server")(status, *endpoints(served), None, status)
    routes.router.routes[:] = [route for route in routes.router.routes if route.path in _ROUTES]
    logging.getLogger("transformers.cli.serving").setLevel(logging.ERROR)  # 5.17 warns of every request.

    async def application(scope: Any, receive: Any, send: Any) -> None:
        RECEIVE.set(receive)
        await routes(scope, receive, send)

    return uvicorn.Server(uvicorn.Config(application, lifespan="off", log_level="warning"))
