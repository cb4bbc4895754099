"""What Qualcomm's libraries say about themselves: their version, and their error codes."""

import mmap
import re
from pathlib import Path
from typing import NamedTuple

SDK = "qnn_sdk"  # its name among a file's tools
_BUILD_ID = re.compile(rb"v(\d+\.\d+\.\d+\.\d{6,})")
_CODE = re.compile(r"\berr(?:or)?\b[\s:=]*(0x[0-9a-f]+|\d+)\b", re.IGNORECASE)


class Explanation(NamedTuple):
    words: str
    is_labs_fault: bool


_NO_SKEL = Explanation(
    "the NPU's own library (the skel) is missing, or from another SDK than the rest. Give the lab one whole SDK that "
    "has this HTP architecture",
    True,
)
# In order of precedence, since one error draws others after it.
_ERRORS = {
    1008: _NO_SKEL,
    5000: Explanation(
        "the lab's libraries are older than the file. Give the lab the SDK in the file's manifest, or a later one", True
    ),
    1002: Explanation(
        "the NPU has no memory for a shard. Raise num_sharding, or use fewer bits or a shorter max_seq_len", False
    ),
    5010: Explanation(
        "the NPU's driver refused the settings that the file loads with, such as the buffer that its shards share. "
        "Build with the lab's SDK and for this SoC, or try another num_sharding",
        False,
    ),
}


def build_id(library: Path) -> str | None:
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        match = _BUILD_ID.search(content)
        return match[1].decode() if match else None


def explain(log: str) -> Explanation | None:
    if skel := re.search(r"Failed to load skel.*", log, re.IGNORECASE):  # its code differs between SDKs
        named = "".join(f" {code}" for code in _codes_in(skel[0])[:1])
        return _NO_SKEL._replace(words=f"Qualcomm's error{named}: {_NO_SKEL.words}")
    codes = _codes_in(log)
    for code, known in _ERRORS.items():
        if code in codes:
            return known._replace(words=f"Qualcomm's error {code}: {known.words}")
    return None


def _codes_in(log: str) -> list[int]:
    return [int(code, 16 if code.lower().startswith("0x") else 10) for code in _CODE.findall(log)]
