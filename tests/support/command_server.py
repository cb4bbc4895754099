"""Runs `pteline` commands as forks of one process that has made the slow imports, which saves each several seconds.

The command on the tests' PATH hands its arguments, folder, environment and streams to this server, passes signals on,
and ends as the fork does. A test that passes `cold=True` gets the installed command.
"""

import atexit
import contextlib
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from importlib import import_module
from pathlib import Path

CLIENT = """#!{python} -IS
import json, os, signal, socket, sys
(server := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)).connect({address!r})
socket.send_fds(server, [json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode()], [0, 1, 2])
fork = int(server.recv(99))
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: os.kill(fork, number))
sys.exit(int(server.recv(99) or 137))
"""
# Prefect reads its settings when it is imported, and OpenVINO and Qualcomm's libraries do not share a process.
NOT_PRELOADED = ("pteline.flows", "pteline.tasks", "pteline.__main__", "pteline.evaluation.harness")
NOT_PRELOADED += ("pteline.backends.openvino.", "pteline.backends.qnn.", "pteline.sources.dvc", "pteline.configs")


@contextlib.contextmanager
def serving():
    """Gives the folder that has the command, and the pieces that XNNPACK has compiled."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        (command := Path(folder, "pteline")).write_text(CLIENT.format(python=sys.executable, address=address))
        command.chmod(0o755)
        arguments = [sys.executable, __file__, str(listener.fileno()), folder]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            arguments, pass_fds=[listener.fileno()], env=os.environ | {"OMP_NUM_THREADS": "1"}, **streams
        ) as server:
            listener.close()
            try:
                yield folder
            finally:
                server.kill()


def preload(stamps):
    import torch

    import pteline
    from project import share_stamps
    from pteline.backends.xnnpack.delegates import compile_piece
    from pteline.cache.reachability import definitions_in
    from pteline.runtime.kernels import load_kernels

    load_kernels()
    for name in [module.name for module in pkgutil.walk_packages(pteline.__path__, "pteline.")]:
        definitions_in(name)
        if not name.startswith(NOT_PRELOADED):
            import_module(name)
    for name in ("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto", "boto3"):
        import_module(name)
    for name in ("executorch.runtime", "executorch.extension.llm.runner", "matplotlib.figure", "pytorch_tokenizers"):
        import_module(name)
    for name in ("alembic.command", "dateparser", "docket", "fastapi", "griffe", "httpx", "sqlalchemy.orm", "uvicorn"):
        with contextlib.suppress(ImportError):  # what Prefect imports
            import_module(name)
    compile_piece("first", torch.nn.Linear(4, 4), (torch.zeros(1, 4),))  # tracing imports much more
    share_stamps(Path(stamps))


def run_command(client, request, streams):
    from pteline.cli.app import main
    from pteline.process import child, warm

    sys.argv, folder, environment = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if not os.fork():  # pteline's own warm process, which it would otherwise start afresh
        os.setsid()
        os.dup2(theirs.fileno(), 0)
        for each in (ours.detach(), theirs.detach(), client.detach(), *streams):
            os.close(each)
        warm.main()
    theirs.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stderr.reconfigure(line_buffering=True)
    starter, start_guard = warm.WarmStarter(), child._start_guard
    starter._socket = ours
    child._start_guard = lambda call, *pipes: start_guard(replace(call, starter=starter), *pipes)
    client.send(str(os.getpid()).encode())
    threading.Thread(target=lambda: client.recv(1) or os.kill(os.getpid(), signal.SIGKILL), daemon=True).start()
    gc.enable()
    try:
        main()
    except SystemExit as ending:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
        client.send(str(ending.code or 0).encode())
    finally:
        os._exit(1)


if __name__ == "__main__":
    gc.disable()
    listener = socket.socket(fileno=int(sys.argv[1]))
    preload(sys.argv[2])
    atexit._clear()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while not select.select([listener, 0], [], [])[0].count(0):  # its input ends with the tests
        with listener.accept()[0] as client:
            request, streams, *_ = socket.recv_fds(client, 1 << 20, 3)
            if not os.fork():
                listener.close()
                run_command(client, request, streams)
            for stream in streams:
                os.close(stream)
