"""`pteline inspect`."""

from pathlib import Path

from pteline.backends import BACKENDS
from pteline.cli.plan import show_precision
from pteline.cli.terminal import Terminal, size
from pteline.errors import UnavailableError
from pteline.evaluation.measurements import EncodingAudit
from pteline.process.isolated import run_isolated
from pteline.quant.encodings import Precision
from pteline.runtime.contracts import DECODE_METHOD, position_form
from pteline.runtime.media_contracts import TEXT_DECODER, check_multimodal, runner_objections
from pteline.runtime.program import ProgramSummary, check_is_program, grouped, summarize
from pteline.store.bundle import MODEL_FILE, is_bare_file
from pteline.store.releases import find_bundle


def inspect_path(terminal: Terminal, path: Path) -> int:
    bundle = None if is_bare_file(path) else find_bundle(path)
    model = bundle.folder / MODEL_FILE if bundle else path.absolute()
    check_is_program(model)
    program = ProgramSummary.model_validate(run_isolated("inspect", summarize, {"path": model}))
    check_multimodal(program, path)
    objections, form = runner_objections(program), _position_form(program)
    audit = _audit(model, program)
    terminal.document(
        program.model_dump(mode="json")
        | {
            "runners": {name: {"accepts": not reasons, "objections": reasons} for name, reasons in objections.items()},
            "positions": form,
            "encodings": bundle.manifest.precision if bundle else None,
            "shared_encodings": _audit_document(audit),
            "manifest": bundle.manifest.model_dump(mode="json") if bundle else None,
        }
    )
    terminal.say(f"{model}: {size(program.size_bytes)}", "bold")
    for name, method in program.methods.items():
        terminal.say(f"\nmethod {name}", "bold")
        rows = [("input", text) for text in grouped(method.inputs)] + [("output", t) for t in grouped(method.outputs)]
        rows += [("delegates", _counts(method.delegate_calls)), ("kernels", _counts(method.kernel_calls))]
        rows += [("undelegated linears", ", ".join(method.undelegated_products) or "none")]
        terminal.table(["", ""], [*rows, ("planned memory", size(method.planned_bytes))])
    if form:
        terminal.say(f"\npositions: {form}")
    terminal.say("\nmetadata", "bold")
    terminal.table(["", ""], [(name, str(value)) for name, value in program.metadata.items()])
    terminal.say("\nencodings", "bold")
    if bundle:
        show_precision(terminal, [Precision.model_validate(row) for row in bundle.manifest.precision])
    else:
        terminal.say("  A bundle's manifest lists them; this file has none beside it.")
    if audit:
        _show_audit(terminal, audit)
    terminal.say("\nstock runners", "bold")
    for name, reasons in objections.items():
        terminal.say(f"  {name}: " + (f"refuses it: {'; '.join(reasons)}" if reasons else "accepts it"))
    if bundle:
        runner = bundle.manifest.runner
        terminal.say("\n".join([f"  {runner.command}", *(f"  {note}" for note in (*runner.notes, *runner.warnings))]))
    return 0


def _position_form(program: ProgramSummary) -> str | None:
    decoder = program.methods.get(TEXT_DECODER) or program.methods.get("forward")
    return position_form(decoder.inputs[1].shape) if decoder and len(decoder.inputs) == 2 else None


def _audit(model: Path, program: ProgramSummary) -> EncodingAudit | UnavailableError | None:
    delegates = {name for method in program.methods.values() for name in method.delegate_calls}
    for backend in BACKENDS.values():
        if backend.audit and backend.delegate_id in delegates and DECODE_METHOD in program.methods:
            try:
                backend.tool_versions()
            except UnavailableError as error:
                return error
            return EncodingAudit.model_validate(run_isolated("inspect", backend.audit.function, {"model": model}))
    return None


def _audit_document(audit: EncodingAudit | UnavailableError | None) -> dict[str, object] | None:
    if isinstance(audit, EncodingAudit):
        return {"status": "failed" if audit.mismatches else "passed", **audit.model_dump()}
    return {"status": "not run", "reason": str(audit)} if audit else None


def _show_audit(terminal: Terminal, audit: EncodingAudit | UnavailableError) -> None:
    terminal.say("\nshared encodings, read back from the compiled graphs", "bold")
    if isinstance(audit, UnavailableError):
        terminal.say(f"  not run: {audit}")
        return
    terminal.table(["", "", ""], [(row.tensor, row.encoding, f"{len(row.places)} places") for row in audit.tensors])
    for mismatch in audit.mismatches:
        terminal.say(f"  MISMATCH: {mismatch}", "red")
    if not audit.mismatches:
        terminal.say("  Each has the same encoding in every place.")


def _counts(calls: dict[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in calls.items()) or "none"
