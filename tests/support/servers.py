"""Web apps on loopback, in this process."""

import socket
import threading
from contextlib import contextmanager

import uvicorn


@contextmanager
def serving_app(app, port=0):
    """Yield its address."""
    config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=0.1)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(30)
