"""`pteline inspect`."""

from pathlib import Path

from pteline.cli.isolated import run_isolated
from pteline.cli.plan import show_precision
from pteline.cli.terminal import Terminal, size
from pteline.quant.encodings import Precision
from pteline.runtime.contracts import runner_objections
from pteline.runtime.program import ProgramSummary, check_is_program
from pteline.store.bundle import MANIFEST_FILE, MODEL_FILE
from pteline.store.releases import find_bundle


def inspect_path(terminal: Terminal, path: Path) -> int:
    is_bare = path.is_file() and not (path.name == MODEL_FILE and path.with_name(MANIFEST_FILE).exists())
    bundle = None if is_bare else find_bundle(path)
    model = bundle.folder / MODEL_FILE if bundle else path.absolute()
    check_is_program(model)
    program = ProgramSummary.model_validate(
        run_isolated("inspect", "pteline.runtime.program:summarize", {"path": model})
    )
    objections = runner_objections(program)
    terminal.document(
        program.model_dump(mode="json")
        | {
            "runners": {name: {"accepts": not reasons, "objections": reasons} for name, reasons in objections.items()},
            "encodings": bundle.manifest.precision if bundle else None,
            "manifest": bundle.manifest.model_dump(mode="json") if bundle else None,
        }
    )
    terminal.say(f"{model}: {size(program.size_bytes)}", "bold")
    for name, method in program.methods.items():
        terminal.say(f"\nmethod {name}", "bold")
        rows = [("input", str(tensor)) for tensor in method.inputs] + [("output", str(t)) for t in method.outputs]
        rows += [("delegates", _counts(method.delegate_calls)), ("kernels", _counts(method.kernel_calls))]
        rows += [("undelegated linears", ", ".join(method.undelegated_products) or "none")]
        terminal.table(["", ""], [*rows, ("cache and activations", size(method.planned_bytes))])
    terminal.say("\nmetadata", "bold")
    terminal.table(["", ""], [(name, str(value)) for name, value in program.metadata.items()])
    terminal.say("\nencodings", "bold")
    if bundle:
        show_precision(terminal, [Precision.model_validate(row) for row in bundle.manifest.precision])
    else:
        terminal.say("  A bundle's manifest lists them; this file has none beside it.")
    terminal.say("\nstock runners", "bold")
    for name, reasons in objections.items():
        terminal.say(f"  {name}: " + (f"refuses it: {'; '.join(reasons)}" if reasons else "accepts it"))
    if bundle:
        terminal.say(f"  {bundle.manifest.runner.command}")
    return 0


def _counts(calls: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in calls.items()) or "none"
