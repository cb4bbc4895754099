"""The host's bench for the .pte, and GenAI on the model beside it."""

from typing import Any

import torch

from pteline.backends.openvino.exact_session import ExactSession
from pteline.backends.openvino.genai import EXACT, GENAI_MODEL, greedy_tokens, open_pipeline, paged_attentions
from pteline.backends.openvino.library import computes_in_float32
from pteline.checkpoint.frontend import Probe
from pteline.evaluation.bench import Findings
from pteline.evaluation.checks import at_most, no_problems
from pteline.evaluation.host_bench import HostBench
from pteline.evaluation.measurements import Check, FileRun
from pteline.evaluation.metrics import Window
from pteline.evaluation.parity import exact_tie

_NEW_TOKENS = 16
_SIXTEEN_BITS = (
    "On this CPU the delegate computes in 16 bits, and the scores include that. For float32 on x86, export and run "
    "with OV_CPU_MAX_ISA=AVX2 and ONEDNN_MAX_CPU_ISA=AVX2."
)


class OpenvinoBench(HostBench):
    def examine(self) -> Findings:
        if not computes_in_float32():
            self.exact = ExactSession(self.files.path, self.chunk, self.exam.context)
        found = super().examine()
        if self.exact is not self.session:
            found.runs[0].ran_on.append("OpenVINO on the host, for its blob alone in float32")
            found.warnings.append(_SIXTEEN_BITS)
        if (path := self.files.model / GENAI_MODEL).exists():
            found.checks += self._genai_checks()
            ran = any(check.name == "genai" for check in found.checks)
            found.runs.append(FileRun.of(path, ["OpenVINO GenAI on the host"] * ran))
        return found

    def _genai_checks(self) -> list[Check]:
        layers, found, whole = (
            self.checkpoint.spec.num_hidden_layers,
            paged_attentions(self.files.model),
            self.exam.whole,
        )
        detail = f"OpenVINO's transformation makes {found} PagedAttention for {layers} layers"
        counted = Check(name="paged_attention", passed=found == layers, detail=detail, cause="lower")
        if not counted.passed:
            return [counted]
        count = min(_NEW_TOKENS, (context := self.exam.context) // 4)
        prompts = [whole.tokens[: max(1, (context - count) // share)] for share in (1, 7, 50)]
        pipeline = open_pipeline(self.files.model, context, len(prompts), EXACT)
        # Each token is held to the simulation given those before it, so a near tie leads nothing astray.
        answers = greedy_tokens(pipeline, prompts, count)
        windows = [Window(prompt + answer, len(prompt) - 1) for prompt, answer in zip(prompts, answers, strict=True)]
        rows, chosen = self.simulated(*windows), [token for window in windows for token in window.targets]
        shortfall = float((rows.amax(1) - rows[torch.arange(len(rows)), chosen]).max())
        last = max(window.scored[-1] for window in windows)
        what = f"over {len(chosen)} greedy tokens of GenAI, the most that one lacks of the simulation's best logit"
        return [
            counted,
            at_most("genai", what, shortfall, exact_tie(whole.float_parity.float32_error), "nats", "lower", last),
            _tokenizer_check(pipeline.get_tokenizer(), self.checkpoint.frontend.probes),
        ]


def _tokenizer_check(theirs: Any, probes: list[Probe]) -> Check:
    problems = [
        f"in {probe.text[:30]!r}…, OpenVINO's tokenizer gives other ids than transformers"
        for probe in probes
        if theirs.encode(probe.text, add_special_tokens=probe.starts_a_text).input_ids.data[0].tolist() != probe.ids
    ]
    passed = f"OpenVINO's tokenizer gives the ids of transformers for {len(probes)} texts"
    return no_problems("genai_tokenizer", problems[:1], passed, "tokenizer")
