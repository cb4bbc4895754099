"""Prefect's server, as a job for a child process.

Prefect's own launcher would leave the server running after a SIGKILL; a child of ours cannot outlive its parent.
"""

import os
import socket

from pteline.errors import InputError
from pteline.process.progress import report_text

LOOPBACK_NAMES = ("127.0.0.1", "localhost")


def serve(host: str, port: int, with_ui: bool) -> None:
    """Reports its port at once, so that the parent can set up meanwhile, and again when it answers."""
    try:
        listener = socket.create_server((host, port))
    except OSError as error:
        raise InputError(
            f"cannot listen on {host}:{port} ({os.strerror(error.errno or 0)}). Pass another --port or --host. To join "
            f"a Prefect server that is there, set PREFECT_API_URL=http://{host}:{port}/api."
        ) from None
    port = listener.getsockname()[1]
    report_text(str(port))

    import uvicorn
    from prefect.server.api.server import create_app
    from starlette.middleware.trustedhost import TrustedHostMiddleware

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                report_text(str(port))

    app = create_app(ephemeral=not with_ui, final=True)
    if not os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
        # Whoever reaches the API can run code. A web page could, by pointing a name of its own at this address.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=list(LOOPBACK_NAMES))
    Server(uvicorn.Config(app, log_level="error", lifespan="on")).run([listener])
    raise RuntimeError("the server stopped")
