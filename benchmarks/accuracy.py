"""Each recipe's size and accuracy, and how closely Qualcomm's emulator follows the simulation."""

import json
from pathlib import Path

from measuring import accuracy_of, cost_of, new_folder_parser, parsed, report, run_command
from pteline.errors import GateError

# Each row's target in the shipped config, and the keys that it changes.
ROWS = {
    "8da4w": ("cpu", {}),
    "draft": ("cpu", {"effort": "draft"}),
    "best": ("cpu", {"effort": "best", "max_size_mb": 106}),
    "8da8w": ("cpu", {"quantization": "8da8w"}),
    **{
        recipe: ("sm8650", {"quantization": recipe}) for recipe in ("16a8w", "16a4w_block", "16a8w_kv8", "fp16", "8a8w")
    },
}


def measure(row: str, folder: Path, workspace: Path, text: Path) -> dict:
    target, keys = ROWS[row]
    cost_of(run_command(target, workspace, **keys), folder, exit_codes=(0, GateError.exit_code))
    summary = json.loads((folder / "out").read_text())["targets"][target]
    metrics = summary["metrics"]
    figures = {"status": summary["status"], "file (MB)": round(metrics["size_bytes"] / 1e6, 1)}
    figures["KL in validate"] = f"{metrics['kl']:.3g}"
    if summary["status"] == "rejected":
        return figures
    bundle = Path(summary["bundle"])
    figures |= accuracy_of(bundle, text)
    for rung in json.loads((bundle / "manifest.json").read_text())["measurements"]["rungs"]:
        for check in rung["checks"]:
            if check["cause"] != "quantize" and check["value"] is not None:
                figures[f"{check['name']}, and its limit"] = f"{check['value']:.3g}, {check['limit']:.3g}"
    return figures


def main() -> None:
    parser = new_folder_parser(__doc__, needs_text=True, is_cold=False)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="only these")
    given = parsed(parser)
    report({row: measure(row, given.folder / row, given.workspace, given.text) for row in given.rows}, given.folder)


if __name__ == "__main__":
    main()
