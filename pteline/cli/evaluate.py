"""`pteline eval`."""

from pathlib import Path

from pteline.backends import BACKENDS
from pteline.checkpoint.reader import Checkpoint, read_checkpoint
from pteline.checkpoint.source import absolute_source, fetch
from pteline.cli.isolated import run_isolated
from pteline.cli.terminal import Terminal, size
from pteline.documents import read_text
from pteline.errors import InputError
from pteline.evaluation.measurements import Score
from pteline.quant.windows import cut
from pteline.runtime.program import check_is_program
from pteline.store.bundle import MODEL_FILE, Bundle, Inputs
from pteline.store.releases import find_bundle
from pteline.store.workspace import find_stand_in

# No tokenizer averages more characters a token, so the rest of a long file need not be tokenized.
_CHARACTERS_PER_TOKEN = 32


def evaluate_bundle(
    terminal: Terminal, workspace: Path, path: Path, text: Path, source: str | None, windows: int, window_tokens: int
) -> int:
    content = read_text(text)[: windows * window_tokens * _CHARACTERS_PER_TOKEN]
    bundle = None
    if path.is_file() and source:
        check_is_program(path)
        model, checkpoint = path.absolute(), _read(source)
    else:
        bundle = find_bundle(path)
        model, checkpoint = bundle.folder / MODEL_FILE, _float_model(bundle.manifest.inputs, source)
    tokens = checkpoint.tokenizer().encode(content)[: windows * window_tokens]
    cut(tokens, window_tokens)  # refuses a text that is too short
    arguments = {"checkpoint": checkpoint, "tokens": tokens, "window_tokens": window_tokens, "count": windows}
    simulation = BACKENDS[bundle.manifest.options["backend"]].simulate_function if bundle else None
    if bundle and simulation:
        arguments["quantized"] = _quantized_weights(bundle, workspace)
        arguments["window_tokens"] = min(window_tokens, bundle.manifest.options["max_seq_len"])
    else:
        arguments["model"] = model
    with terminal.progress() as bars:
        function = simulation or "pteline.evaluation.yardstick:score_program"
        score = Score.model_validate(run_isolated("eval", function, arguments, bars.follower("scoring")))
    terminal.document(
        score.model_dump(mode="json") | {"size_bytes": model.stat().st_size, "simulated": bool(simulation)}
    )
    rows = [
        ("scored", "the simulation, since this machine only emulates the file" if simulation else "the file itself"),
        ("KL to the float model", f"{score.kl:.4f} ± {score.kl_standard_error:.4f} nats a token"),
        ("perplexity", f"{score.perplexity:.2f}, against {score.reference_perplexity:.2f} in float"),
        ("top-1 agreement", f"{score.top1:.1%}"),
        ("tokens scored", str(score.tokens)),
        ("file", size(model.stat().st_size)),
    ]
    terminal.table(["", ""], rows)
    return 0


def _quantized_weights(bundle: Bundle, workspace: Path) -> Path:
    if quantized := find_stand_in(bundle, "quantized", workspace):
        return quantized
    raise InputError(
        f"This bundle is scored in simulation, and its quantized weights are not in {workspace}. "
        "Pass the --workspace that built it, or run `pteline stage quantize` on its config."
    )


def _read(source: str) -> Checkpoint:
    return read_checkpoint(fetch(absolute_source(source, Path.cwd())))


def _float_model(inputs: Inputs, source: str | None) -> Checkpoint:
    advice = "Pass the checkpoint that it was made from with --model."
    is_local = Path(inputs.source).is_absolute()
    if not source and is_local and not Path(inputs.source).exists():
        raise InputError(f"The bundle's float model is no longer at {inputs.source}. {advice}")
    checkpoint = (
        _read(source) if source else read_checkpoint(fetch(inputs.source, None if is_local else inputs.revision))
    )
    if checkpoint.files != inputs.checkpoint_files:
        raise InputError(f"{checkpoint.folder} is not this bundle's float model: its files differ. {advice}")
    return checkpoint
