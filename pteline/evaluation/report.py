"""The report: one page with no scripts and nothing to fetch, and the same in Markdown for Prefect's UI."""

import re
import textwrap
from importlib import resources
from pathlib import Path

from jinja2 import Environment, FunctionLoader, StrictUndefined
from markupsafe import Markup

from pteline.evaluation.figures import Figures
from pteline.evaluation.gates import Verdict
from pteline.evaluation.plots import draw_plots
from pteline.runtime.program import grouped
from pteline.store.bundle import MARKDOWN_REPORT_FILE, REPORT_FILE

_MOST_NAMES = 12
_FENCED_WIDTH = 64  # Prefect's UI does not wrap a block of text
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|#&~!@]|:(?=/)|(?<=www)\.", re.IGNORECASE)


def write_reports(out: Path, title: str, verdict: Verdict, figures: Figures, facts: dict[str, str]) -> None:
    measured = verdict.measurements
    content = {"title": title, "verdict": verdict, "measured": measured, "figures": figures, "facts": facts}
    content["plots"] = {name: Markup(uri) for name, uri in draw_plots(figures, measured).items()}
    for name, options in ((REPORT_FILE, {"autoescape": True}), (MARKDOWN_REPORT_FILE, {"finalize": _as_plain_text})):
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
        (out / name).write_text(environment.get_template(f"{name}.jinja").render(content), encoding="utf-8")


def _some(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_NAMES else f"{', '.join(names[:3])} and {len(names) - 3} more"


def _as_plain_text(value: object) -> str:
    """No value can open a tag, a link or a cell. Prefect's UI would show character references as they are written."""
    return value if isinstance(value, Markup) else _MARKDOWN_SYNTAX.sub(r"\\\g<0>", " ".join(str(value).split()))


def _fenced(text: str) -> Markup:
    text = "\n".join(textwrap.fill(line, _FENCED_WIDTH) for line in text.splitlines())
    fence = "`" * max(len(run) + 1 for run in ["``", *re.findall("`+", text)])
    return Markup(f"{fence}\n{text}\n{fence}")
