"""Changing a .pte's program after ExecuTorch has written it. Its segments are copied as they are."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from executorch.exir._serialize._program import _ExtendedHeader, _insert_flatbuffer_header, _program_to_flatbuffer
from executorch.exir._serialize.padding import aligned_size, pad_to
from executorch.exir.schema import DataLocation, DataSegment, NamedData, Program

from pteline.errors import PtelineError
from pteline.runtime.program import read_flatbuffer

Read = Callable[[int, int], bytes]  # by offset among the segments, and size
_SEGMENT_ALIGNMENT = 128


@contextmanager
def rewritten(model: Path) -> Iterator[tuple[Program, Read]]:
    source = model.rename(model.with_name("unfinished.pte"))
    program, base = read_flatbuffer(source)
    with source.open("rb") as file, model.open("wb") as copy:

        def read(offset: int, size: int) -> bytes:
            file.seek(base + offset)
            return file.read(size)

        yield program, read
        flatbuffer = _program_to_flatbuffer(program)
        header_size = aligned_size(_ExtendedHeader.EXPECTED_LENGTH, flatbuffer.max_alignment)
        size = header_size + len(flatbuffer.data)
        new_base = aligned_size(size, _SEGMENT_ALIGNMENT)
        header = _ExtendedHeader(size, new_base, source.stat().st_size - base).to_bytes()
        front = _insert_flatbuffer_header(flatbuffer.data, r"ET[0-9a-zA-Z]{2}", pad_to(header, header_size))
        copy.write(pad_to(front, new_base))
        file.seek(base)
        shutil.copyfileobj(file, copy)
    source.unlink()


def add_aliases(program: Program, read: Read, aliases: Mapping[str, bytes]) -> None:
    """Give each key the constant that has its bytes, so that a tied embedding and head are stored once.

    A kernel reads the constant segment, and a delegate reads a segment that it names. The runtime loads each by its
    offset and size, so a named segment can lie inside the constant one. ExecuTorch's own writer has no way to say that.
    """
    constants, segments = program.constant_segment, {}
    starts = [program.segments[constants.segment_index].offset + offset for offset in constants.offsets]
    for key, content in aliases.items():
        alike = (start for start in starts if content.startswith(read(start, min(64, len(content)))))
        if (offset := next((start for start in alike if read(start, len(content)) == content), None)) is None:
            raise PtelineError("The embedding and the head were not stored alike. Please report this.")
        segments[key] = DataSegment(offset=offset, size=len(content))

    # The format keeps segments in the order of their offsets.
    keys, after = sorted(segments, key=lambda key: segments[key].offset), constants.segment_index + 1
    program.segments[after:after] = [segments[key] for key in keys]
    for user in [*program.named_data, *(program.mutable_data_segments or [])]:
        user.segment_index += len(keys)
    for delegate in (delegate for plan in program.execution_plan for delegate in plan.delegates):
        delegate.processed.index += len(keys) if delegate.processed.location == DataLocation.SEGMENT else 0
    program.named_data += [NamedData(key=key, segment_index=index) for index, key in enumerate(keys, after)]
