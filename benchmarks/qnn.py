"""pteline's whole cold run for SM8650 beside `llama.py --compile_only`."""

from measuring import MODEL, accuracy_of, cold_run, cost_of, new_folder_parser, parsed, report
from pteline.backends.qnn.traffic import TRAFFIC_FILE, FileTraffic, traffic_in
from pteline.checkpoint.source import fetch
from pteline.runtime.contracts import DECODE_METHOD, PREFILL_METHOD
from qnn_peer import compile_command


def main() -> None:
    given, checkpoint = parsed(new_folder_parser(__doc__)), fetch(MODEL)  # neither side is timed downloading
    ours, theirs = given.folder / "pteline", given.folder / "llama.py"
    cost, bundle = cold_run("sm8650", ours)
    results = {"pteline": cost, "llama.py": cost_of(compile_command(checkpoint, theirs), theirs)}
    counts = {
        "pteline": FileTraffic.read(bundle / TRAFFIC_FILE).methods,
        "llama.py": traffic_in((theirs / "out").read_bytes(), [DECODE_METHOD, PREFILL_METHOD]),
    }
    for name, methods in counts.items():
        for method, traffic in methods.items():
            results[name] |= {f"{method}: {what[:-6]} (MB)": round(count / 1e6, 1) for what, count in traffic}
    for name, model in {"pteline": bundle / "model.pte", "llama.py": theirs / "hybrid_llama_qnn.pte"}.items():
        results[name]["file (MB)"] = round(model.stat().st_size / 1e6, 1)
    results["pteline"] |= accuracy_of(bundle, given.text) if given.text else {}
    report(results, given.folder)


if __name__ == "__main__":
    main()
