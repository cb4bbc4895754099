"""`pteline plan`."""

from pathlib import Path

from pteline.addresses import folder_for
from pteline.cli.terminal import Terminal, size
from pteline.config import Config
from pteline.pipeline.dvc_inputs import declare_inputs
from pteline.pipeline.dvc_keys import write_keys
from pteline.pipeline.dvc_outputs import check_replaceable
from pteline.pipeline.planning import make_plan
from pteline.quant.encodings import Precision
from pteline.request.resolving import Request

_FILES_SHOWN = 5
_CHARACTERS_SHOWN = 600


def declare_to_dvc(terminal: Terminal, config: Config, has_unseen: bool = False) -> None:
    """Before the checkpoint is read, since a stage that DVC has yet to run may write it."""
    if added := declare_inputs(config, Path("dvc.yaml"), has_unseen):
        terminal.note(f"The config reads more than dvc.yaml said, so its plan stage now has {', '.join(added)}.")


def show_plan(terminal: Terminal, request: Request, jobs: int | None = None, out: Path | None = None) -> int:
    if out:
        check_replaceable(out := folder_for("--out", out), [])
        write_keys(request, out)
        if request.media and (request.config.calibration.data or request.config.validation.data):
            declare_to_dvc(terminal, request.config, has_unseen=True)  # the files that its rows name
    plan = make_plan(request, jobs)
    terminal.document(plan)
    terminal.say(f"{plan.name}: {plan.parameters / 1e6:.1f} million parameters in {plan.layers} layers", "bold")
    terminal.table(
        ["", ""],
        [*((key, plan.origins[key]) for key in plan.origins if key not in plan.data), ("channel", plan.channel)],
    )
    for purpose, data in plan.data.items():
        terminal.say(f"\n{purpose}: {data.rows:,} rows, {data.tokens:,} tokens", "bold")
        is_built_in, more = plan.origins[purpose].startswith("built-in"), len(data.files) - _FILES_SHOWN
        files = ", ".join(data.files[:_FILES_SHOWN]) + f" and {more} more" * (more > 0)
        facts = [("files", "built-in" if is_built_in else files), *(("skipped", what) for what in data.skipped)]
        cut = "…" * (len(data.first_sample) > _CHARACTERS_SHOWN)
        terminal.table(["", ""], [*facts, ("first sample", repr(data.first_sample[:_CHARACTERS_SHOWN]) + cut)])
    for name, target in plan.targets.items():
        terminal.say(f"\n{name}: {target.backend}, {target.quantization}", "bold")
        shards = (f"layers {s.first_layer}-{s.last_layer} ({size(s.weight_bytes)})" for s in target.shards)
        times = (f"{seconds} s at {effort}" for effort, seconds in target.quantize_seconds.items())
        lengths = [str(length) for length in sorted({candidate.prefill_ar_len for candidate in target.candidates})]
        chunk = f"{' or '.join(lengths) or target.prefill_ar_len} at a time" + ", as a device decides" * bool(lengths)
        shapes = [each.lookahead for each in target.candidates] or [target.lookahead]
        rate = "" if target.min_pass_rate is None else f", min_pass_rate {target.min_pass_rate}"
        facts = [
            ("context", f"{target.max_seq_len} tokens, prefilled {chunk}"),
            *[("lookahead", "; or ".join(dict.fromkeys(map(str, shapes))))] * bool(target.lookahead),
            ("gates", f"max_kl {target.gates.max_kl}, max_ppl_ratio {target.gates.max_ppl_ratio}{rate}"),
            ("effort", f"{target.effort}; rounding takes about {', '.join(times)}"),
            ("shards", ", ".join(shards)),
            ("file", f"about {size(target.file_bytes)}, and {size(target.kv_cache_bytes)} of KV cache on the device"),
            ("memory", f"about {size(target.peak_memory_bytes)} to export"),
        ]
        if target.device:
            facts.append(("device", target.device))
        if target.unavailable:
            facts.append(("not built here", target.unavailable))
        for stage, step in () if target.unavailable else target.stages.items():
            facts.append((stage, "reused" if step.cached else f"runs: {'; '.join(step.reasons)}"))
        terminal.table(["", ""], facts)
        terminal.say()
        if target.precision:
            show_precision(terminal, target.precision)
        else:
            terminal.say("  quantize will choose each weight's precision, to fill max_size_mb.")
        for warning in target.warnings:
            terminal.say(f"  warning: {warning}", "yellow")
    terminal.say(
        f"\nThe run needs about {size(plan.disk_bytes)} of disk; {size(request.workspace.free_bytes())} are free."
    )
    return 0


def show_precision(terminal: Terminal, precision: list[Precision]) -> None:
    rows = [(row.weights, row.inputs, size(row.stored_bytes), ", ".join(row.layers)) for row in precision]
    terminal.table(["weights", "inputs", "size", "layers"], rows)
