"""The report's plots, as data URIs of SVG images. The same figures give the same bytes."""

import base64
import io
from collections import defaultdict
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from pteline.device.tuning import Tuning
from pteline.evaluation.figures import BlockFigures, Figures
from pteline.evaluation.measurements import Measurements

_STYLE: Any = {
    "svg.hashsalt": "pteline",
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_SMALLEST_KL = 1e-5  # a logarithmic axis has no zero


def draw_plots(figures: Figures, measured: Measurements) -> dict[str, str]:
    """By name. A float model has only `bytes`, and a draft lacks `size`."""
    with matplotlib.rc_context(_STYLE):
        plots = {"bytes": _bytes_by_layer(figures.blocks)}
        if figures.frontier.points:
            plots["size"] = _size_against_kl(figures, measured)
        if any(block.error for block in figures.blocks):
            plots["error"] = _error_by_layer(figures.blocks)
        return {name: _data_uri(axes.figure) for name, axes in plots.items()}


def draw_tuning(tuning: Tuning) -> str:
    """A line for each prompt length and number of shards, with the range of the runs."""
    timed = [candidate for candidate in tuning.decoding_as_best if candidate.speeds]
    lines = defaultdict(list)
    for candidate in timed:
        shards = f", {candidate.num_sharding} shards" if len({c.num_sharding for c in timed}) > 1 else ""
        for speed in candidate.speeds:
            lines[f"{speed.prompt_tokens} prompt tokens{shards}"].append((candidate.prefill_ar_len, speed.ttft_ms))
    with matplotlib.rc_context(_STYLE):
        axes = _axes("prefill_ar_len", "First token (ms)")
        for label, points in lines.items():
            lengths, times = zip(*points, strict=True)
            ranges = [[t.median - t.lowest for t in times], [t.highest - t.median for t in times]]
            axes.errorbar(lengths, [t.median for t in times], ranges, marker="o", capsize=3, label=label)
        axes.set_xscale("log", base=2)
        ticks = sorted({candidate.prefill_ar_len for candidate in timed})
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
        axes.legend()
        return _data_uri(axes.figure)


def _size_against_kl(figures: Figures, measured: Measurements) -> Any:
    axes, frontier, earlier = _axes("File (MB)", "KL (nats a token)"), figures.frontier, figures.earlier

    def draw(sizes: list[int], losses: list[float], style: str, label: str, **marker: Any) -> None:
        axes.plot(
            [size / 1e6 for size in sizes], [max(kl, _SMALLEST_KL) for kl in losses], style, label=label, **marker
        )

    curve = frontier.points
    draw(
        [point.size_bytes for point in curve], [point.kl for point in curve], "C0-", "best mix of precisions, estimated"
    )
    if frontier.chosen:
        draw(
            [frontier.chosen.size_bytes],
            [frontier.chosen.kl],
            "C0o",
            "this mix, estimated",
            markersize=11,
            fillstyle="none",
        )
    if earlier and earlier.is_comparable and not measured.media:
        draw([earlier.size_bytes], [earlier.quality.kl], "C7s", f"version {earlier.version}, measured")
    draw([measured.program.size_bytes], [measured.on_text.kl], "C1D", "this file, measured")
    axes.set_yscale("log")
    axes.yaxis.set(
        major_locator=LogLocator(subs=(1, 3)),
        major_formatter=FuncFormatter(lambda value, _: f"{value:g}"),
        minor_formatter=NullFormatter(),
    )
    axes.grid(alpha=0.25)
    axes.legend(loc="lower left")
    return axes


def _error_by_layer(blocks: list[BlockFigures]) -> Any:
    axes, measured = _axes("After layer", "Error in the residual"), [b for b in blocks if b.error is not None]
    axes.bar(range(len(measured)), [block.error for block in measured])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _name_blocks(axes, measured)
    return axes


def _bytes_by_layer(blocks: list[BlockFigures]) -> Any:
    axes, below = _axes("Layer", "MB"), [0.0] * len(blocks)
    for precision in sorted({name for block in blocks for name in block.stored_bytes}):
        heights = [block.stored_bytes.get(precision, 0) / 1e6 for block in blocks]
        axes.bar(range(len(blocks)), heights, bottom=below, label=precision)
        below = [bottom + height for bottom, height in zip(below, heights, strict=True)]
    axes.set_ylim(0, 1.05 * max(below))
    axes.figure.legend(loc="outside upper center", ncols=5)
    _name_blocks(axes, blocks)
    return axes


def _axes(x: str, y: str) -> Any:
    return Figure(figsize=(9, 2.9), layout="constrained").add_subplot(xlabel=x, ylabel=y)


def _name_blocks(axes: Any, blocks: list[BlockFigures]) -> None:
    step = len(blocks) // 20 + 1
    names = {index: block.name.removeprefix("layers.") for index, block in enumerate(blocks)}
    shown = [index for index, name in names.items() if not name.isdecimal() or int(name) % step == step - 1]
    if step > 1:  # leave room for the two long names
        shown = [index for index in shown if not names[index].isdecimal() or step < index < len(blocks) - 2]
    axes.set_xticks(shown, [names[index] for index in shown])


def _data_uri(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return f"data:image/svg+xml;base64,{base64.b64encode(content.getvalue()).decode()}"
