"""validate for OpenVINO: the host's ladder for the .pte, and GenAI on the model beside it."""

from pathlib import Path
from typing import Any

import torch

from pteline.backends.openvino.exact_session import ExactSession
from pteline.backends.openvino.genai import EXACT, GENAI_MODEL, greedy_tokens, open_pipeline, paged_attentions
from pteline.backends.openvino.library import computes_in_float32
from pteline.checkpoint.frontend import Probe
from pteline.checkpoint.reader import Checkpoint
from pteline.evaluation.checks import at_most, no_problems
from pteline.evaluation.context import WholeContext
from pteline.evaluation.host_ladder import measure_on_host
from pteline.evaluation.ladder import logits_of
from pteline.evaluation.measurements import MEASUREMENTS_FILE, Check, FileRun
from pteline.evaluation.metrics import Window
from pteline.evaluation.parity import exact_tie
from pteline.quant.simulation import QuantizedParts
from pteline.store.bundle import MODEL_FILE

_NEW_TOKENS = 16
_SIXTEEN_BITS = (
    "On this CPU the delegate computes in 16 bits, and the scores include that. For float32 on x86, export and run "
    "with OV_CPU_MAX_ISA=AVX2 and ONEDNN_MAX_CPU_ISA=AVX2."
)


@torch.no_grad()
def measure(
    out: Path,
    checkpoint: Checkpoint,
    max_seq_len: int,
    prefill_ar_len: int,
    reference: Path,
    context: Path,
    quantized: Path,
    model: Path,
) -> None:
    path = model / MODEL_FILE
    exact = None if computes_in_float32() else ExactSession(path, prefill_ar_len, max_seq_len)
    measured = measure_on_host(checkpoint, prefill_ar_len, reference, context, quantized, path, exact)
    checks, (run,), others = measured.build_checks, measured.runs, []
    if exact:
        run = run.model_copy(update={"ran_on": [*run.ran_on, "OpenVINO on the host, for its blob alone in float32"]})
    if (model / GENAI_MODEL).exists():
        checks = checks + _genai_checks(checkpoint, WholeContext.read(context), quantized, model)
        ran = any(check.name == "genai" for check in checks)
        others = [FileRun.of(model / GENAI_MODEL, ["OpenVINO GenAI on the host"] * ran)]
    update = {"build_checks": checks, "runs": [run, *others], "warnings": [_SIXTEEN_BITS] if exact else []}
    measured.model_copy(update=update).write(out / MEASUREMENTS_FILE)


def _genai_checks(checkpoint: Checkpoint, whole: WholeContext, quantized: Path, model: Path) -> list[Check]:
    spec, found = checkpoint.spec, paged_attentions(model)
    detail = f"OpenVINO's transformation makes {found} PagedAttention for {spec.num_hidden_layers} layers"
    counted = Check(name="paged_attention", passed=found == spec.num_hidden_layers, detail=detail, cause="lower")
    if not counted.passed:
        return [counted]
    context = len(whole.tokens) - 1
    count = min(_NEW_TOKENS, context // 4)
    prompts = [whole.tokens[: max(1, (context - count) // share)] for share in (1, 7, 50)]
    pipeline = open_pipeline(model, context, len(prompts), EXACT)
    # Each token is held to the simulation given those before it, so a near tie leads nothing astray.
    windows = [Window(p + a, len(p) - 1) for p, a in zip(prompts, greedy_tokens(pipeline, prompts, count), strict=True)]
    simulation = logits_of(QuantizedParts(spec, quantized), quantized, windows)
    rows, chosen = torch.cat(list(map(simulation, range(len(windows))))), [t for w in windows for t in w.targets]
    shortfall = float((rows.amax(1) - rows[torch.arange(len(rows)), chosen]).max())
    last = max(window.scored[-1] for window in windows)
    what = f"over {len(chosen)} greedy tokens of GenAI, the most that one lacks of the simulation's best logit"
    return [
        counted,
        at_most("genai", what, shortfall, exact_tie(whole.float_parity.float32_error), "nats", "lower", last),
        _tokenizer_check(pipeline.get_tokenizer(), checkpoint.frontend.probes),
    ]


def _tokenizer_check(theirs: Any, probes: list[Probe]) -> Check:
    problems = [
        f"in {probe.text[:30]!r}…, OpenVINO's tokenizer gives other ids than transformers"
        for probe in probes
        if theirs.encode(probe.text, add_special_tokens=probe.starts_a_text).input_ids.data[0].tolist() != probe.ids
    ]
    passed = f"OpenVINO's tokenizer gives the ids of transformers for {len(probes)} texts"
    return no_problems("genai_tokenizer", problems[:1], passed, "tokenizer")
