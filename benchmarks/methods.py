"""What each quantization method contributes: 8da4w in simulation, with them switched on in turn at `effort: fast`."""

import argparse
import json
import time
from pathlib import Path

from measuring import CONFIG, MODEL, new_folder_parser, parsed
from pteline.config import load_config
from pteline.evaluation.logits import GraphLogits, ReferenceLogits, compare
from pteline.evaluation.yardstick import yardstick_windows
from pteline.model.graphs import graph_of
from pteline.process.shortcuts import take_shortcuts
from pteline.quant.calibration import gather_fisher, gather_statistics
from pteline.quant.effort import TOKENS
from pteline.quant.forms import EMBEDDING_MIX, HEAD_COMMON, HEAD_MIX
from pteline.quant.quantizer import quantize
from pteline.quant.simulation import QuantizedModel, RoundingOperators
from pteline.request.resolving import prepare
from pteline.store.workspace import Workspace

_WINDOW_TOKENS = 512
_SWITCHES = {
    "GPTQ": {"gptq": True},
    "rotation": {"rotated": True},
    "SmoothQuant": {"smooth": True},
    "GPTAQ": {"gptaq": True},
    "Fisher": {"fisher": True},
}


def ladder(request):
    """Each row's name, encodings and methods. A row has all that the rows above it have."""
    (target,) = request.targets
    weights = {
        name: scheme
        for name, scheme in target.encodings.weights.items()
        if name not in (EMBEDDING_MIX, HEAD_MIX, HEAD_COMMON)
    }
    encodings = target.encodings.model_copy(update={"weights": weights, "rotated": False, "shared_table": False})
    off = {"smooth": False, "gptq": False, "gptaq": False, "fisher": False}
    methods = request.methods(target, "fast").model_copy(update=off)
    yield "RTN", encodings, methods
    for name, switch in _SWITCHES.items():
        if "rotated" in switch:
            encodings = encodings.model_copy(update=switch)
        else:
            methods = methods.model_copy(update=switch)
        yield name, encodings, methods
    yield "head", target.encodings, request.methods(target, "fast")


def main() -> None:
    parser = new_folder_parser(__doc__, needs_text=True)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", nargs="+", help="only these, such as: RTN head")
    given = parsed(parser)
    take_shortcuts()  # as a step does
    request = prepare(
        load_config(CONFIG, [f"model.source={json.dumps(given.model)}"]), Workspace(given.folder), ["cpu"]
    )
    checkpoint, budget, exams = request.checkpoint, request.targets[0].budget, []
    # The second text is of another kind: source code that every Python has.
    for path, count in ((given.text, 16), (Path(argparse.__file__), 6)):
        tokens = checkpoint.tokenizer().encode(path.read_text(encoding="utf-8")[:200_000])
        windows = yardstick_windows(tokens, _WINDOW_TOKENS, count)
        exams.append(windows)
    expected = ReferenceLogits(checkpoint)
    (statistics := given.folder / "statistics").mkdir()
    gather_statistics(statistics, checkpoint, request.calibration, TOKENS["best"])
    (fisher := given.folder / "fisher").mkdir()
    gather_fisher(fisher, checkpoint, statistics)

    print("| | MB | KL | KL on code | CPU time (s) |\n|---|---|---|---|---|")
    for name, encodings, methods in ladder(request):
        if given.rows and name not in given.rows:
            continue
        (out := given.folder / name).mkdir()
        started = time.process_time()
        quantize(out, checkpoint, encodings, methods, statistics, fisher)
        seconds, ours = time.process_time() - started, GraphLogits(RoundingOperators(QuantizedModel(out)))
        ours.prepare(window for windows in exams for window in windows)
        scores = [compare(expected, ours, windows) for windows in exams]
        losses = " | ".join(f"{score.kl:.3f} ± {score.kl_standard_error:.3f}" for score in scores)
        size = budget.file_bytes(graph_of(checkpoint.spec), encodings) / 1e6
        print(f"| {name} | {size:.1f} | {losses} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
