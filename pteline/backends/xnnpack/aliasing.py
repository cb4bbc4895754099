"""Storing bytes once that both a kernel and a delegate read, as those of a tied embedding and head are.

A kernel reads the constant segment, and a delegate reads a segment that it names. The runtime loads each by its offset
and size, so a named segment can lie inside the constant one. ExecuTorch's own writer has no way to say that.
"""

import shutil
from collections.abc import Mapping
from pathlib import Path

from executorch.exir._serialize._program import _ExtendedHeader, _insert_flatbuffer_header, _program_to_flatbuffer
from executorch.exir._serialize.padding import aligned_size, pad_to
from executorch.exir.schema import DataLocation, DataSegment, NamedData

from pteline.errors import PtelineError
from pteline.runtime.program import read_flatbuffer

_SEGMENT_ALIGNMENT = 128


def add_aliases(model: Path, aliases: Mapping[str, bytes]) -> None:
    if aliases:
        unfinished = model.rename(model.with_name("unfinished.pte"))
        _write_with_aliases(unfinished, model, aliases)
        unfinished.unlink()


def _write_with_aliases(source: Path, destination: Path, aliases: Mapping[str, bytes]) -> None:
    """Copy a .pte, and give each key the constant that has its bytes."""
    program, base = read_flatbuffer(source)
    constants = program.constant_segment
    start, after = program.segments[constants.segment_index].offset, constants.segment_index + 1
    with source.open("rb") as file:

        def holds(offset: int, content: bytes) -> bool:
            file.seek(base + start + offset)
            return file.read(len(content[:64])) == content[:64] and file.read(len(content[64:])) == content[64:]

        segments = {}
        for key, content in aliases.items():
            offset = next((offset for offset in constants.offsets if holds(offset, content)), None)
            if offset is None:
                raise PtelineError("The embedding and the head were not stored alike. Please report this.")
            segments[key] = DataSegment(offset=start + offset, size=len(content))

        # The format keeps segments in the order of their offsets.
        keys = sorted(segments, key=lambda key: segments[key].offset)
        program.segments[after:after] = [segments[key] for key in keys]
        for user in [*program.named_data, *(program.mutable_data_segments or [])]:
            user.segment_index += len(keys)
        for delegate in (delegate for plan in program.execution_plan for delegate in plan.delegates):
            delegate.processed.index += len(keys) if delegate.processed.location == DataLocation.SEGMENT else 0
        program.named_data += [NamedData(key=key, segment_index=index) for index, key in enumerate(keys, after)]

        flatbuffer = _program_to_flatbuffer(program)
        header_size = aligned_size(_ExtendedHeader.EXPECTED_LENGTH, flatbuffer.max_alignment)
        size = header_size + len(flatbuffer.data)
        new_base = aligned_size(size, _SEGMENT_ALIGNMENT)
        header = _ExtendedHeader(size, new_base, source.stat().st_size - base).to_bytes()
        front = _insert_flatbuffer_header(flatbuffer.data, r"ET[0-9a-zA-Z]{2}", pad_to(header, header_size))
        file.seek(base)
        with destination.open("wb") as copy:
            copy.write(pad_to(front, new_base))
            shutil.copyfileobj(file, copy)
