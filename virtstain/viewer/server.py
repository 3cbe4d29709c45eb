"""A web server on loopback, on a thread of its own."""

import os
import socket
import threading
import time

import uvicorn
from starlette.types import ASGIApp

from virtstain.errors import VirtstainError

HOST = "127.0.0.1"


def listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise VirtstainError(
            f"Port {port} cannot be used: {cause}. Pass another --port, or leave it out to get a free one."
        ) from error
    # Connections inherit this. Without it a small tile waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server:
    """Starts at once. It leaves the program's logging and signals alone, and logs no address."""

    def __init__(self, app: ASGIApp, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=10,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        while self._thread.is_alive():
            # Not `join`: one that Ctrl-C interrupts can mark the thread as ended while it runs.
            time.sleep(0.05)

    def close(self) -> None:
        """Waits for the requests in progress."""
        self._server.should_exit = True
        self._thread.join()
