"""`pteline tune`."""

import json
from pathlib import Path

from pteline.cache.slots import available_cores
from pteline.cli.run import checked_request, following
from pteline.cli.terminal import Terminal
from pteline.config import load_config
from pteline.deferred import deferred_imports
from pteline.device.tables import tuning_table
from pteline.device.tuning import TUNING_FILE, TUNING_REPORT_FILES, Tuning
from pteline.errors import GateError, InputError, LabError, PtelineError, suggestion
from pteline.flows.connection import join
from pteline.flows.launch import launch
from pteline.ir.lookahead import LOOKAHEAD_KEYS
from pteline.pipeline.planning import check_room
from pteline.request.resolving import Target
from pteline.stages.devices import need_of

with deferred_imports():
    from pteline.flows.tune import tune

_BAR_WIDTH = 40


def tune_target(
    terminal: Terminal,
    workspace: Path,
    path: Path,
    name: str | None,
    overrides: list[str],
    lists: dict[str, list[str] | None],
    jobs: int | None,
) -> int:
    names = list(load_config(path, overrides).targets)
    if name is None and len(names) > 1:
        raise InputError(f"The config has several targets: {', '.join(names)}. Choose one with --target.")
    if (name := name or names[0]) not in names:
        raise InputError(f"--target {name}: the config has no such target. {suggestion(name, names)}")
    listed = [f"targets.{name}.{key}={json.dumps(','.join(given))}" for key, given in lists.items() if given]
    options = load_config(path, [*overrides, *listed]).targets[name]
    keys = [*options.tuned_keys, *(key for key in ("prefill_ar_len", *LOOKAHEAD_KEYS) if getattr(options.tune, key))]
    config = load_config(path, [*overrides, *listed, *(f"targets.{name}.{k}=auto" for k in keys or ["prefill_ar_len"])])
    request = checked_request(terminal, config, [name], workspace)
    _check_device(request.targets[0])
    check_room(request, ("calibrate", "quantize", "lower"))
    with following(terminal, request, jobs or available_cores()) as execution:
        terminal.divert_noise(execution.logs / "pteline.log")
        launch(tune, execution)
        if execution.failures or execution.ended_tasks is None:
            raise next(iter(execution.failures.values()), PtelineError("Interrupted. Finished steps are kept."))
        folder = execution.outcomes[f"lower {name} choice"].artifact.folder
        tuning, report = Tuning.read(folder / TUNING_FILE), folder / TUNING_REPORT_FILES[0]
    if not tuning.best:
        raise (GateError if tuning.candidates[0].outcome == "model_failed" else LabError)(tuning.message)
    terminal.document(tuning.model_dump(mode="json", exclude={"format_version"}) | {"report": str(report)})
    _show(terminal, tuning)
    terminal.say(
        f"Set that in targets.{name}, or use `{next(iter(keys), 'prefill_ar_len')}: auto`. The plot is in {report}"
    )
    return 0


def _check_device(target: Target) -> None:
    if target.unavailable:
        raise target.unavailable
    if not (need := need_of(target)).choice.local:
        join()
        from pteline.flows.dispatch import absence

        if reason := absence(need):
            raise LabError(f"Nothing was built, since {reason}.")


def _show(terminal: Terminal, tuning: Tuning) -> None:
    terminal.table(*tuning_table(tuning))
    times = {c.label: (c.prefill_ar_len, c.ttft_ms) for c in tuning.decoding_as_best if c.ttft_ms}
    slowest = max((time for _, time in times.values()), default=1)
    terminal.say()
    for length, time in times.values():
        terminal.say(f"  {length:>5} {'█' * round(_BAR_WIDTH * time / slowest)} {time:.1f} ms")
    terminal.say()
    for line in tuning.remarks:
        terminal.say(line, "dim")
    terminal.say(tuning.message, "bold green")
