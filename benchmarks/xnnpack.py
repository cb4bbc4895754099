"""pteline's whole cold run, at the default effort and as a draft, beside ExecuTorch's export_llm."""

from measuring import MODEL, accuracy_of, cold_run, cost_of, new_folder_parser, parsed, report
from pteline.checkpoint.source import fetch
from xnnpack_peer import CONTEXT, export_command


def main() -> None:
    given, checkpoint = parsed(new_folder_parser(__doc__)), fetch(MODEL)  # neither side is timed downloading
    ours, theirs = given.folder / "pteline", given.folder / "export_llm"
    peer_cost = cost_of(export_command(checkpoint, theirs), theirs)
    cost, bundle = cold_run("cpu", ours, max_seq_len=CONTEXT)
    draft_cost, draft = cold_run("cpu", given.folder / "draft", max_seq_len=CONTEXT, effort="draft")
    results = {"pteline": cost, "draft": draft_cost, "export_llm": peer_cost}
    models = {"pteline": bundle / "model.pte", "draft": draft / "model.pte", "export_llm": theirs / "peer.pte"}
    for name, model in models.items():
        results[name]["file (MB)"] = round(model.stat().st_size / 1e6, 1)
        results[name] |= accuracy_of(model, given.text) if given.text else {}
    report(results, given.folder)


if __name__ == "__main__":
    main()
