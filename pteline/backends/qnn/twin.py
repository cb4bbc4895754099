"""Tying a file with shared weights, which no host can run, to the twin that the emulator ran in its place.

The twin holds each constant once for each graph, and the shared file holds it once. Only the compiler's own
description of the graphs, a few percent of the bytes, differs in form and cannot be compared.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy
from executorch.backends.qualcomm.serialization.qc_schema_serialize import flatbuffer_to_option
from numpy.lib.stride_tricks import sliding_window_view

from pteline.backends.qnn.audit import audit_encodings
from pteline.backends.qnn.options import DELEGATE_ID
from pteline.evaluation.checks import at_most, no_problems
from pteline.evaluation.measurements import Check, EncodingAudit
from pteline.runtime.kv_updaters import Array
from pteline.runtime.program import read_flatbuffer

_BLOCK = 128  # bytes; the compiler aligns constants to this
_PIECE = 32  # sharing interleaves some tables of block scales in pieces of this size
# A description repeats itself, or looks like weights, only for a few blocks at a time.
_TWICE_RUN, _DENSE_RUN, _RUN_EDGE = 32, 8, 2
_DISTINCT_IN_WEIGHTS, _DISTINCT_IN_SCALES = 60, 8
_MOST_ZEROS = 80  # a sparse record with their size follows each graph's constants, and sharing changes it
_BLOCKS_AT_ONCE = 1 << 16
_FACTORS = numpy.random.default_rng(0).integers(2**63, size=_BLOCK // 8, dtype=numpy.uint64) * 2 + 1


def twin_checks(model: Path, twin: Path, audit: EncodingAudit) -> list[Check]:
    ours, theirs = (_without_sharing(read_flatbuffer(path)[0]) for path in (model, twin))
    if ours != theirs or audit != audit_encodings(twin):
        return [no_problems("twin", ["the twin's program or encodings differ from those of model.pte"], "")]
    compared, missing = 0, 0
    for (is_shared, shared), (_, unshared) in zip(_segments(model), _segments(twin), strict=True):
        if not is_shared:
            compared, missing = compared + len(shared) // _BLOCK, missing + (not numpy.array_equal(shared, unshared))
            continue
        constants = _constant_blocks(unshared)
        is_found = numpy.isin(_hashes(unshared, _PIECE), _hashes(shared, _PIECE)).reshape(len(constants), -1).all(1)
        compared, missing = compared + int(constants.sum()), missing + int((constants & ~is_found).sum())
    share = _BLOCK * compared / twin.stat().st_size
    what = f"of {compared} blocks of weights and scales in the twin, {share:.0%} of it, the number that model.pte lacks"
    return [
        no_problems("twin", [], "the twin has the program, the signatures and the encodings of model.pte"),
        at_most("twin_weights", what, missing, 0, "count", "lower"),
    ]


def _without_sharing(program: Any) -> list[Any]:
    """Return the methods, less the two options that sharing changes."""

    def plain(delegate: Any) -> Any:
        options = [flatbuffer_to_option(bytes(spec.value)) for spec in delegate.compile_specs]
        for htp in (each.backend_options.htp_options for each in options):
            htp.use_weight_sharing, htp.max_sf_buf_size, htp.use_multi_contexts = False, 0, False
        return replace(delegate, compile_specs=options)

    return [
        replace(plan, delegates=[plain(each) if each.id == DELEGATE_ID else each for each in plan.delegates])
        for plan in program.execution_plan
    ]


def _segments(path: Path) -> Iterator[tuple[bool, Array]]:
    """Yield each segment's bytes, and whether several methods use it."""
    (program, base), content = read_flatbuffer(path), numpy.memmap(path, mode="r")
    used = [delegate.processed.index for plan in program.execution_plan for delegate in plan.delegates]
    for index, segment in enumerate(program.segments):
        yield used.count(index) > 1, content[base + segment.offset :][: segment.size]


def _constant_blocks(binary: Array) -> Array:
    """Return which of a twin's blocks are constants: both graphs have them, or they are dense as weights are."""
    _, inverse, counts = numpy.unique(_hashes(binary, _BLOCK), return_inverse=True, return_counts=True)
    distinct = numpy.concatenate(
        [1 + (numpy.diff(numpy.sort(part, kind="stable")) > 0).sum(1) for part in _blocks(binary)]
    )
    is_filled = numpy.concatenate([(part == 0).sum(1) <= _MOST_ZEROS for part in _blocks(binary)])
    twice = _inside_runs(counts[inverse] > 1, _TWICE_RUN) & (distinct >= _DISTINCT_IN_SCALES) & is_filled
    return twice | _inside_runs(distinct >= _DISTINCT_IN_WEIGHTS, _DENSE_RUN)


def _inside_runs(flags: Array, length: int) -> Array:
    """Return which flags stand in a run of this length or more, and not at its very ends."""
    starts = sliding_window_view(numpy.pad(flags, (0, length - 1)), length).all(1)
    return numpy.convolve(starts, numpy.pad(numpy.ones(length - 2 * _RUN_EDGE), _RUN_EDGE))[: len(flags)] > 0


def _hashes(binary: Array, size: int) -> Array:
    words = (part.view(numpy.uint64).reshape(-1, size // 8) for part in _blocks(binary))
    return numpy.concatenate([(each ^ (each >> 32)) @ _FACTORS[: size // 8] for each in words])


def _blocks(binary: Array) -> list[Array]:
    blocks = binary[: len(binary) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    return numpy.split(blocks, range(_BLOCKS_AT_ONCE, len(blocks), _BLOCKS_AT_ONCE))
