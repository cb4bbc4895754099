"""Private. The backends, by name. Nothing outside this package names one."""

from typing import Any

from pteline.backends.protocol import Backend
from pteline.backends.qnn.backend import Qnn
from pteline.backends.xnnpack.backend import Xnnpack

DEFAULT_BACKEND: Backend[Any] = Xnnpack()
_ALL: list[Backend[Any]] = [DEFAULT_BACKEND, Qnn()]
BACKENDS = {backend.name: backend for backend in _ALL}
