"""Private. The backends, by name. Nothing outside this package names one."""

from pteline.backends.protocol import Backend
from pteline.backends.xnnpack.backend import Xnnpack

DEFAULT_BACKEND: Backend = Xnnpack()
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in [DEFAULT_BACKEND]}
