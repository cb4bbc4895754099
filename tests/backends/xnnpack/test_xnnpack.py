"""The real compiler and runtime, called directly."""

import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from project import CONFIG, Project, sampled
from pteline.backends.modules import Applied
from pteline.backends.sharding import cut_shard
from pteline.backends.xnnpack.assembly import assemble
from pteline.backends.xnnpack.delegates import Stamper, compile_piece
from pteline.backends.xnnpack.lowering import lower_shard
from pteline.backends.xnnpack.modules import XnnpackModules
from pteline.backends.xnnpack.pieces import PieceModule, cut_graph
from pteline.errors import InputError, PtelineError
from pteline.ir.streaming import inputs_of, run_blocks
from pteline.ir.torch_operators import TorchOperators
from pteline.model.graphs import graph_of
from pteline.quant.calibration import gather_statistics
from pteline.quant.effort import Methods
from pteline.quant.methods.quarot import rotated
from pteline.quant.quantizer import quantize
from pteline.quant.simulation import QuantizedModel, RoundingOperators
from pteline.runtime.media_contracts import runner_objections
from pteline.runtime.program import read_flatbuffer, summarize
from pteline.runtime.session import load_program, open_session
from pteline.stages.memory import of_cache
from tiny import kl, our_logits, random_tokens, save_tiny, sqnr_db, transformers_logits

MIXED = """
activations: dynamic8
weights:
  - {match: "*", bits: 4, group_size: 32}
  - {match: embedding, bits: 8}
  - {match: "*.v_proj", bits: 8}
  - {match: "*.o_proj", bits: 4}
  - {match: "*.k_proj", bits: float}
gates: {max_kl: 1, max_ppl_ratio: 2}
"""
OVERFLOW = """
import sys
from pteline.runtime.kernels import load_kernels
load_kernels()
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
runner = TextLLMRunner(*sys.argv[1:])
def attempt(prompt, new_tokens):
    try:
        runner.generate(prompt, GenerationConfig(max_new_tokens=new_tokens, temperature=0.0, echo=False))
        print("\\nRESULT ok", flush=True)
    except RuntimeError:
        print("\\nRESULT refused", flush=True)
attempt("~" * 200, 1)
runner.reset(); attempt("~" * 60, 30)
runner.reset(); attempt("~" * 40, 2); attempt("~" * 40, 2)
runner.reset(); attempt("~" * 40, 2)
"""


class Build:
    """A three-layer model with biases, taken through quantize."""

    def __init__(self, folder: Path, *overrides, **shape):
        self.folder = folder
        save_tiny(folder / "checkpoint", num_hidden_layers=3, attention_bias=True, mlp_bias=True, head_dim=24, **shape)
        (folder / "pteline.yaml").write_text(CONFIG)
        (folder / "mixed.yaml").write_text(MIXED)
        request = Project(folder).request(*overrides)
        self.checkpoint, self.target = request.checkpoint, request.targets[0]
        self.spec = self.checkpoint.spec
        statistics, self.quantized = self.new("statistics"), self.new("quantized")
        gather_statistics(statistics, self.checkpoint, request.calibration, 256)
        quantize(self.quantized, self.checkpoint, self.target.encodings, Methods(), statistics)

    def new(self, name):
        (self.folder / name).mkdir()
        return self.folder / name

    def lower(self):
        self.lowered = []
        for shard in self.target.shards:
            cut, out = self.new(f"cut-{shard.start}"), self.new(f"lowered-{shard.start}")
            cut_shard(
                cut,
                (shard.start, shard.stop),
                self.target.backend.shard_blocks(graph_of(self.spec), shard.layers),
                self.quantized,
            )
            lower_shard(out, cut)
            self.lowered.append(out)
        return self

    def assemble(self, context, chunk):
        out = self.new(f"model-{context}-{chunk}")
        assemble(out, self.checkpoint.tokens, self.quantized, self.lowered, context, chunk)
        return out / "model.pte"


def test_a_float_file_matches_transformers_for_any_prompt_length_and_chunk(tmp_path):
    build = Build(tmp_path, "targets.cpu.quantization=none", tie_word_embeddings=True).lower()
    tokens = random_tokens(200)
    expected = transformers_logits(tmp_path / "checkpoint", tokens)
    for context, chunk in [(64, 16), (16, 1), (200, 200)]:
        model = build.assemble(context, chunk)
        assert runner_objections(summarize(model))["TextLLMRunner"] == []
        session = open_session(model)
        for length in sorted({1, chunk - 1, chunk, chunk + 1, 3 * chunk + 2, context} & set(range(1, context + 1))):
            session.reset()
            assert (session.feed(tokens[:length]) - expected[length - 1]).abs().max() < 1e-3
            for position in range(length, min(length + 3, context)):
                assert (session.feed([tokens[position]]) - expected[position]).abs().max() < 1e-3
        with pytest.raises(InputError, match=f"context holds {context}"):
            session.feed([0])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "most_scores", "kernel_calls"),
    sampled([(6, 2, 10**9, 0), (4, 1, 0, 3), (4, 4, 10**9, 3), (4, 2, 0, 3)], (6, 2, 10**9, 0), (4, 1, 0, 3)),
)
def test_rings_and_both_ways_to_attend_match_transformers_in_a_second_conversation_too(
    heads, kv_heads, most_scores, kernel_calls, tmp_path, monkeypatch
):
    monkeypatch.setattr("pteline.backends.xnnpack.attention._MOST_SCORES", most_scores)
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 96}
    windows = {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}
    model = Build(tmp_path, "targets.cpu.quantization=none", **shape, **windows).lower().assemble(100, 8)
    assert summarize(model).methods["forward"].kernel_calls.get("llama::custom_sdpa", 0) == kernel_calls
    session = open_session(model)
    for tokens, stops in [(random_tokens(100), [8, 9, 10, 45, 47, *range(48, 75), 100]), ([7, 8] * 20, [1, 2, 5, 40])]:
        expected = transformers_logits(tmp_path / "checkpoint", tokens)
        session.reset()
        for stop in stops:
            assert (session.feed(tokens[session.position : stop]) - expected[stop - 1]).abs().max() < 1e-3


def test_a_model_with_only_windows_holds_them_and_a_chunk_and_still_stops_at_the_context(tmp_path):
    sizes = ["targets.cpu.quantization=none", "targets.cpu.max_seq_len=4096", "targets.cpu.prefill_ar_len=8"]
    build = Build(tmp_path, *sizes, model_type="mistral", sliding_window=12, max_position_embeddings=4096)
    model, a_token = build.lower().assemble(4096, 8), 3 * 2 * build.spec.num_key_value_heads * 24 * 4
    assert of_cache(build.spec, build.target) == (12 + 8) * a_token
    assert summarize(model).methods["forward"].planned_bytes < 4096 * a_token / 20
    forward = (program := load_program(model)).load_method("forward")
    forward.execute([torch.ones(1, 2, dtype=torch.int64), torch.tensor([4094])])
    with pytest.raises(RuntimeError):
        program.load_method("forward").execute([torch.ones(1, 2, dtype=torch.int64), torch.tensor([4095])])


def test_a_file_with_every_kind_of_encoding_computes_the_simulation(tmp_path):
    build, tokens = (
        Build(tmp_path, "targets.cpu.quantization=mixed.yaml", "targets.cpu.num_sharding=1"),
        random_tokens(40),
    )
    model = build.lower().assemble(64, 16)
    session = open_session(model)
    actual = torch.stack([session.feed([token]) for token in tokens])

    def distance(operators):
        return (our_logits(QuantizedModel(build.quantized), tokens, operators) - actual).abs().amax(-1)

    # Until a rounding flips, the two agree to float precision; without rounded activations they never do.
    assert distance(RoundingOperators).min() < 1e-4
    assert distance(RoundingOperators).max() < 0.5
    assert distance(TorchOperators).min() > 1e-2
    forward = summarize(model).methods["forward"]
    assert forward.delegate_calls == {"XnnpackBackend": 4 + 3}  # pieces, and attention for several tokens
    assert (forward.kernel_calls["llama::custom_sdpa"], forward.kernel_calls["llama::update_cache"]) == (3, 6)
    assert not forward.undelegated_products
    assert [tensor.shape for tensor in forward.outputs] == [[1, 512]]


@pytest.mark.parametrize("recipe", sampled(["8da4w", "8da8w"], "8da4w"))
def test_a_tied_table_is_stored_once_and_serves_both_ends(recipe, tmp_path):
    from executorch.exir._serialize._program import deserialize_pte_binary

    shape = {"tie_word_embeddings": True, "vocab_size": 4096}
    build = Build(tmp_path, f"targets.cpu.quantization={recipe}", "targets.cpu.num_sharding=1", **shape)
    model, tokens, quantized = (
        build.lower().assemble(64, 16),
        [*random_tokens(37), 512, 513, 4095],
        QuantizedModel(build.quantized),
    )
    session = open_session(model)
    actual = torch.stack([session.feed([token]) for token in tokens])
    assert sqnr_db(our_logits(quantized, tokens, RoundingOperators), actual) > 25
    assert kl(transformers_logits(tmp_path / "checkpoint", tokens), actual) < (0.2 if recipe == "8da4w" else 0.005)

    if recipe == "8da4w":  # the commonest eighth of the tokens is rounded twice
        both, texts = (
            (TorchOperators(rotated(build.checkpoint.model())), RoundingOperators(quantized)),
            [tokens[:37], [3000]],
        )
        exact, rounded = ([each["residual.0"] for each in run_blocks(one, inputs_of(texts), 1)] for one in both)
        assert sqnr_db(exact[0], rounded[0]) > 30 > sqnr_db(exact[1], rounded[1]) > 15

    content = model.read_bytes()
    table = max(deserialize_pte_binary(content).named_data.buffers, key=len)
    assert len(table) >= 4096 * 32 and content.count(table) == 1
    assert len(content) <= build.target.file_bytes
    offsets = [segment.offset for segment in read_flatbuffer(model)[0].segments]
    assert offsets == sorted(offsets)


def test_a_stamped_piece_has_the_bytes_of_one_compiled_with_a_symbolic_length_and_every_pass(tmp_path):
    build = Build(tmp_path, "targets.cpu.quantization=mixed.yaml")
    model, stamper = QuantizedModel(build.quantized), Stamper()
    _, *middle, _ = cut_graph(model.graph)[1].values()
    template, other = (PieceModule(piece, XnnpackModules(model)) for piece in middle)
    inputs = middle[0].example_inputs()
    assert stamper.stamp(template) is None
    stamper.remember(template, compile_piece("template", template, inputs))
    symbolic = [tuple([{1: torch.export.Dim("tokens", min=1, max=inputs[0].shape[1])}] * len(inputs))]
    assert stamper.stamp(other) == compile_piece("other", other, inputs, symbolic, every_pass=True)


def test_a_template_with_two_equal_tensors_is_not_used_where_they_differ():
    def pair(first, second):
        return torch.nn.Sequential(
            Applied(functional.linear, torch.full((4, 4), first)),
            Applied(functional.linear, torch.full((4, 4), second)),
        )

    stamper = Stamper()
    stamper.remember(pair(1.0, 1.0), compile_piece("equal", pair(1.0, 1.0), (torch.zeros(1, 4),)))
    assert stamper.stamp(pair(2.0, 2.0)) is not None
    assert stamper.stamp(pair(2.0, 3.0)) is None


def test_an_operator_that_xnnpack_refuses_is_an_error():
    module = torch.nn.Sequential(Applied(functional.linear, torch.ones(4, 4)), torch.nn.Softshrink())
    with pytest.raises(PtelineError, match="did not take odd whole"):
        compile_piece("odd", module, (torch.zeros(1, 4),))


def test_the_stock_runner_is_stopped_at_the_end_of_the_context_and_stays_usable(published, tmp_path):
    (bundle,) = published.releases.glob("0001-*")
    # The runner prints its answers, which need not be UTF-8.
    script = f"import os; os.dup2(os.open({str(tmp_path / 'out')!r}, os.O_WRONLY | os.O_CREAT), 1)\n{OVERFLOW}"
    finished = published.call("-c", script, bundle / "model.pte", bundle / "tokenizer.json", program=sys.executable)
    lines = (tmp_path / "out").read_bytes().splitlines()
    results = [line.split()[1] for line in lines if line.startswith(b"RESULT ")]
    assert results == [b"refused", b"refused", b"ok", b"refused", b"ok"]
    assert "op_update_cache" in finished.stderr
