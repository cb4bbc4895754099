"""report.html: one page, with no scripts and nothing to fetch."""

from importlib import resources

from jinja2 import Environment, StrictUndefined

from pteline.evaluation.gates import Verdict
from pteline.quant.encodings import Precision
from pteline.runtime.program import grouped


def render_report(
    title: str, verdict: Verdict, precision: list[Precision], facts: dict[str, str], layer_errors: dict[str, float]
) -> str:
    template = resources.files("pteline.evaluation").joinpath("report.html.jinja").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["megabytes"] = lambda count: f"{count / 1e6:.1f} MB"
    environment.filters["brief"] = lambda tensors: "; ".join(grouped(tensors))
    return environment.from_string(template).render(
        title=title,
        verdict=verdict,
        measured=verdict.measurements,
        precision=precision,
        facts=facts,
        layer_errors=layer_errors,
    )
