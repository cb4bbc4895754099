"""`pteline run` and `pteline stage`."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from pteline.addresses import folder_for
from pteline.api.arguments import is_an_experiment
from pteline.api.exporting import run_export
from pteline.cache.slots import available_cores
from pteline.cache.step import STAGES
from pteline.cli.interrupts import end_soon_after_an_interrupt
from pteline.cli.terminal import Bars, Terminal, size
from pteline.config import Config
from pteline.deferred import deferred_imports
from pteline.device.tables import speed_table
from pteline.pipeline.dvc_keys import leave_unpublished
from pteline.pipeline.dvc_outputs import check_replaceable, write_outputs
from pteline.pipeline.execution import Event, Execution, executing
from pteline.pipeline.planning import check_room
from pteline.pipeline.recording import is_to_record, record
from pteline.pipeline.summary import Summary, TargetSummary, exit_code, summarize
from pteline.request.resolving import Request, prepare
from pteline.stages.in_order import run_in_order
from pteline.store.entries import LATEST
from pteline.store.workspace import Workspace

with deferred_imports():
    from pteline.flows.dispatch import dispatch


def checked_request(terminal: Terminal, config: Config, targets: list[str] | None, workspace: Path) -> Request:
    with terminal.busy(f"fetching and checking {config.model.source}"):
        return prepare(config, Workspace(workspace), targets or [])


def run_flow(terminal: Terminal, request: Request, jobs: int | None) -> tuple[Summary, int]:
    """The second result is the exit code."""
    check_room(request)
    with following(terminal, request, jobs or available_cores()) as execution:
        terminal.divert_noise(execution.logs / "pteline.log")
        summary = run_export(execution)
    _show(terminal, summary, STAGES)
    return summary, exit_code(execution)


def run_stage(terminal: Terminal, request: Request, stage: str, out: Path | None) -> int:
    stages = STAGES[: STAGES.index(stage) + 1]
    if out:
        check_replaceable(out := folder_for("--out", out), [stage])
    check_room(request, stages)
    with following(terminal, request, jobs=1) as execution:
        run_in_order(execution, stage)
        if not out and is_to_record(execution):  # with --out, DVC has the bundle as the stage's output
            record(execution)
        summary = summarize(execution, publishing=stage == "publish")
        # The figures and the report of a rejected file are worth keeping.
        if out and (not execution.failures or (stage == "validate" and exit_code(execution) == 3)):
            write_outputs(execution, summary, stage, out)
    if stage == "publish" and is_an_experiment():
        leave_unpublished(request)
    terminal.document(summary)
    _show(terminal, summary, (stage,))
    return exit_code(execution)


@contextlib.contextmanager
def following(terminal: Terminal, request: Request, jobs: int) -> Iterator[Execution]:
    end_soon_after_an_interrupt(terminal)
    warnings = [each for t in request.targets for each in (*request.local_warnings(t), *request.warnings(t))]
    for warning in () if terminal.as_json else dict.fromkeys(warnings):
        terminal.note(f"warning: {warning}", "yellow")  # while stopping still saves the time
    with terminal.progress() as bars, executing(request, jobs, partial(_follow, terminal, bars), dispatch) as execution:
        bars.show("starting")
        yield execution


def _follow(terminal: Terminal, bars: Bars, event: Event) -> None:
    label = event.step.label
    bars.hide("starting")
    if event.state in ("running", "waiting"):
        bars.show(label, event.fraction, " (another run is building it)" if event.state == "waiting" else "")
        return
    bars.hide(label)
    if event.state == "built" and not terminal.as_json:
        terminal.note(f"{label}: {event.seconds:.0f} s", "dim")


def _show(terminal: Terminal, summary: Summary, stages: tuple[str, ...]) -> None:
    for name, target in summary.targets.items():
        style = {"rejected": "bold red", "failed": "bold red"}.get(target.status, "bold green")
        version = f" as version {target.version}" * bool(target.version)
        channel = f", on the channel {target.channel}" * (target.channel not in (None, LATEST))
        terminal.say(f"{summary.name}, {name}: {target.status}{version}{channel}", style)
        terminal.table(["", ""], [(stage, _describe_stage(target, stage)) for stage in stages])
        if metrics := target.metrics:
            terminal.say(
                f"  {size(metrics.size_bytes)}, KL {metrics.kl:.4f}, perplexity {metrics.perplexity:.2f} "
                f"({metrics.ppl_ratio:.3f} times float), top-1 {metrics.top1:.1%}"
                f"{', in simulation' if metrics.simulated else ''}"
                + ("" if target.device and target.device.speeds else "; not run on a device")
            )
            if metrics.pass_rate is not None:
                terminal.say(f"  pass rate {metrics.pass_rate:.1%} ({metrics.float_pass_rate:.1%} in float)")
            for task, figures in metrics.tasks.items():
                terminal.say(f"  {task}: {', '.join(f'{key} {value:.4g}' for key, value in figures.items())}")
        if target.what_ran:
            terminal.say(f"  {target.what_ran}")
        if target.tuning and target.tuning.best:
            terminal.say(f"  {target.tuning.message}")
        if target.device and target.device.outcome in ("measured", "emulated"):
            terminal.say(f"  {target.device.message}")
        if target.device and target.device.speeds:
            terminal.table(*speed_table(target.device.speeds))
        for warning in target.warnings:
            terminal.say(f"  warning: {warning}", "yellow")
        places = {"remote": target.remote, "bundle": target.bundle, "report": target.report}
        for label, path in (places | {"chosen recipe": target.recipe}).items():
            if path:
                terminal.say(f"  {label}: {path}")
    if summary.dvc_files:
        terminal.say(f"Recorded in DVC: {', '.join(os.path.relpath(path) for path in summary.dvc_files)}")
    if summary.dvc_error:
        terminal.note(f"error: {summary.dvc_error.message}", "red")
    errors = {t.error.message: name for name, t in summary.targets.items() if t.error}
    for message, name in errors.items():
        rejected = summary.targets[name].status == "rejected" or summary.targets[name].cause == "held_back"
        terminal.note(f"error: {f'{name} was not published. ' if rejected else ''}{message}", "red")


def _describe_stage(target: TargetSummary, name: str) -> str:
    stage = target.stages[name]
    if stage.status != "done":
        return stage.status
    return "reused" if stage.cached else f"{stage.seconds:.1f} s, {size(stage.peak_rss_bytes)} of memory"
