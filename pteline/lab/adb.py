"""Calls to adb. Each has a deadline, and none is believed for its exit code alone."""

import re
import subprocess
import uuid
from dataclasses import dataclass
from pathlib import Path

from pteline.errors import LabError
from pteline.lab.config import AndroidConfig

_SLOWEST_BYTES_A_SECOND = 1_000_000
_LISTED = re.compile(r"^(\S+)\t(.+?)\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Adb:
    config: AndroidConfig
    serial: str | None = None

    def devices(self) -> dict[str, str]:
        """Each serial's state. Only `device` is ready."""
        return dict(_LISTED.findall(self._call(["devices"]).decode(errors="replace")))

    def shell(self, script: str, more_seconds: float = 0) -> bytes:
        """What the script printed. The caller quotes each value in it."""
        mark = uuid.uuid4().hex
        output = self._call(["shell", "-n", "-T", f"({script}) 2>&1; echo {mark}$?"], more_seconds)
        printed, found, status = output.rpartition(mark.encode())
        if not found:
            raise LabError("the connection dropped in the middle of a command. Check the cable")
        if status.strip() != b"0":
            raise LabError(f"a command on the device failed: {last_words(printed)}")
        return printed

    def lines(self, script: str, more_seconds: float = 0) -> list[str]:
        return self.shell(script, more_seconds).decode(errors="replace").splitlines()

    def push(self, path: Path, destination: str) -> None:
        self._call(["push", str(path.absolute()), destination], seconds_for(path.stat().st_size))

    def _call(self, arguments: list[str], more_seconds: float = 0) -> bytes:
        options = {"-H": self.config.adb_host, "-P": self.config.adb_port, "-s": self.serial}
        command = [self.config.adb, *(str(word) for pair in options.items() if pair[1] for word in pair), *arguments]
        seconds = self.config.adb_timeout + more_seconds
        try:
            ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds, check=False)
        except subprocess.TimeoutExpired:
            raise LabError(f"adb {arguments[0]} gave no answer in {seconds:.0f} s. Reconnect the device") from None
        except OSError as error:
            advice = "Install it, or give its path in android.adb"
            raise LabError(f"{self.config.adb} cannot be started ({error.strerror}). {advice}") from None
        if ended.returncode:
            raise LabError(f"adb {arguments[0]} failed: {last_words(ended.stdout + ended.stderr)}")
        return ended.stdout


def seconds_for(size: int) -> float:
    """What copying or hashing this many bytes may take."""
    return size / _SLOWEST_BYTES_A_SECOND


def last_words(output: bytes) -> str:
    lines = [line.strip() for line in output.decode(errors="replace").splitlines() if line.strip()]
    return " | ".join(lines[-4:])[-500:] or "it printed nothing"
