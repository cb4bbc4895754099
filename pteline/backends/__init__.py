"""Private. The backends, by name. Nothing outside this package names one."""

from typing import Any

from pteline.backends.base import Backend
from pteline.backends.openvino.backend import Openvino
from pteline.backends.qnn.backend import Qnn
from pteline.backends.xnnpack.backend import Xnnpack
from pteline.errors import UnavailableError
from pteline.store.bundle import EXACT_TOOLS, Manifest

DEFAULT_BACKEND: Backend[Any] = Xnnpack()
_ALL: list[Backend[Any]] = [DEFAULT_BACKEND, Qnn(), Openvino()]
BACKENDS = {backend.name: backend for backend in _ALL}


def check_runnable(manifest: Manifest) -> None:
    """Refuses a machine that lacks a bundle's tools, or has others than it is bound to."""
    for name, here in BACKENDS[manifest.options["backend"]].tool_versions().items():
        if name in EXACT_TOOLS and here != manifest.versions[name]:
            raise UnavailableError(
                f"This bundle's model.pte loads only where {name} is {manifest.versions[name]}, and here it is {here}. "
                "Export it again on this machine, or see docs/openvino.md for a file that loads on more of them."
            )
