"""pteline's whole cold run for SM8650 beside `llama.py --compile_only`."""

from measuring import CONFIG, MODEL, PTELINE, accuracy_of, cost_of, new_folder_parser, parsed, report
from pteline.checkpoint.source import fetch
from pteline.store.releases import find_bundle
from qnn_peer import compile_command


def main() -> None:
    given, checkpoint = parsed(new_folder_parser(__doc__)), fetch(MODEL)  # neither side is timed downloading
    ours, theirs = given.folder / "pteline", given.folder / "llama.py"
    results = {
        "pteline": cost_of([*PTELINE, "run", CONFIG, "--target", "sm8650", "--workspace", ours / "workspace"], ours),
        "llama.py": cost_of(compile_command(checkpoint, theirs), theirs),
    }
    bundle = find_bundle(ours / "workspace/releases/smollm2-135m/sm8650").folder
    for name, model in {"pteline": bundle / "model.pte", "llama.py": theirs / "hybrid_llama_qnn.pte"}.items():
        results[name]["file (MB)"] = round(model.stat().st_size / 1e6, 1)
    results["pteline"] |= accuracy_of(bundle, given.text) if given.text else {}
    report(results, given.folder)


if __name__ == "__main__":
    main()
