"""The report: one page with no scripts and nothing to fetch, and the same in Markdown for Prefect's UI."""

import re
import textwrap
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from pteline.checkpoint.medium import NOUNS
from pteline.device.tables import speed_table, tuning_table
from pteline.device.tuning import TUNING_REPORT_FILES, Tuning
from pteline.evaluation.figures import Figures
from pteline.evaluation.gates import Verdict
from pteline.evaluation.plots import draw_plots, draw_tuning
from pteline.evaluation.task_rung import task_table
from pteline.runtime.program import grouped
from pteline.store.bundle import MARKDOWN_REPORT_FILE, REPORT_FILE

_MOST_NAMES, _MOST_FAILURES = 12, 100
_FENCED_WIDTH = 64  # Prefect's UI does not wrap a block of text
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|#&~!@]|:(?=/)|(?<=www)\.", re.IGNORECASE)


def write_reports(
    out: Path, title: str, verdict: Verdict, figures: Figures, facts: dict[str, str], origins: dict[str, str]
) -> None:
    measured = verdict.measurements
    content: dict[str, Any] = {
        "title": title,
        "verdict": verdict,
        "measured": measured,
        "figures": figures,
        "facts": facts,
        "origins": origins,
        # Those that quantization broke come first.
        "failures": sorted(
            (each for each in verdict.examples if not each.passed), key=lambda each: not each.float_passed
        ),
        "most_failures": _MOST_FAILURES,
    }
    content["plots"] = {name: Markup(uri) for name, uri in draw_plots(figures, measured).items()}
    _render(out, (REPORT_FILE, MARKDOWN_REPORT_FILE), "report", content | _tuning_content(verdict.tuning))


def write_tuning_reports(out: Path, title: str, tuning: Tuning) -> None:
    _render(out, TUNING_REPORT_FILES, "report.tuning", {"title": title} | _tuning_content(tuning))


def _tuning_content(tuning: Tuning | None) -> dict[str, Any]:
    return {"tuning": tuning, "tuning_plot": Markup(draw_tuning(tuning)) if tuning and tuning.best else None}


def _render(out: Path, names: tuple[str, str], template: str, content: dict[str, Any]) -> None:
    """As a page, and as Markdown."""
    escaping: list[dict[str, Any]] = [{"autoescape": True}, {"finalize": _as_plain_text}]
    for name, options in zip(names, escaping, strict=True):
        environment = Environment(
            loader=FunctionLoader(lambda file: resources.files("pteline.evaluation").joinpath(file).read_text("utf-8")),
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            **options,
        )
        environment.filters |= {
            "megabytes": lambda count: f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB",
            "brief": lambda tensors: "; ".join(grouped(tensors)),
            "some": _some,
            "fenced": _fenced,
        }
        environment.globals |= {
            "speed_table": speed_table,
            "tuning_table": tuning_table,
            "task_table": task_table,
            "nouns": NOUNS,
        }
        page = environment.get_template(f"{template}{Path(name).suffix}.jinja")
        (out / name).write_text(page.render(content), encoding="utf-8")


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMES else f"{', '.join(names[:3])} and {len(names) - 3} more"


def _as_plain_text(value: object) -> str:
    """No value can open a tag, a link or a cell. Prefect's UI would show character references as they are written."""
    return value if isinstance(value, Markup) else _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(value).split()))


def _fenced(text: str) -> Markup:
    text = "\n".join(textwrap.fill(line, _FENCED_WIDTH) for line in text.splitlines())
    fence = "`" * max(len(run) + 1 for run in ["``", *re.findall("`+", text)])
    return Markup(f"{fence}\n{text}\n{fence}")
