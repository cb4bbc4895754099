"""Prefect's embedded API server, as a job for a child process.

Prefect's own launcher would leave the server running after a SIGKILL; a child of ours cannot outlive the run.
"""

import socket

from pteline.process.progress import report_text


def serve() -> None:
    """Reports its port at once, so that the parent can set up meanwhile, and again when it answers."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = str(listener.getsockname()[1])
    report_text(port)

    import uvicorn
    from prefect.server.api.server import create_app

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started:
                report_text(port)

    config = uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on")
    Server(config).run([listener])
    raise RuntimeError("the server stopped")
