"""Models with an encoder against transformers, through the real compilers and ExecuTorch's stock runner."""

from dataclasses import dataclass
from datetime import datetime

import pytest
import soundfile
import torch

from project import Project, needs_npu, sampled
from pteline.evaluation.gates import VERDICT_FILE, Verdict, judge
from pteline.media.attachments import attach, encoder_inputs
from pteline.media.prompts import Prompter
from pteline.model.reader import Checkpoint
from pteline.runtime.media_contracts import runner_objections
from pteline.runtime.program import summarize
from pteline.runtime.session import load_program, open_session
from tiny import sqnr_db, write_config
from tiny_media import (
    CONFIGS,
    PLACEHOLDER,
    save_media,
    save_tiny_with_encoder,
    their_answer,
    their_inputs,
)

CPU = {"backend": "xnnpack", "quantization": "none", "max_seq_len": 160, "prefill_ar_len": 16}
NPU = {"backend": "qnn", "soc": "SM8650", "max_seq_len": 96, "prefill_ar_len": 16, "num_sharding": 2}
ONE, TWO = [["Look at ", " and tell."]], [["", " or ", "?"]]


@dataclass
class Case:
    kind: str
    project: Project
    model: torch.nn.Module
    files: list
    checkpoint: Checkpoint

    def prompt(self, turns, **options):
        """Our tokens, what our encoder is given, and transformers' inputs."""
        preprocessing, files = self.checkpoint.preprocessing, self.files[: len(turns[0]) - 1]
        attachments = [attach(file, preprocessing, bool(options)) for file in files]
        prompter = Prompter(self.checkpoint.tokenizer(), preprocessing, False, datetime.now())
        (prompt,) = prompter.turns([], [f"<{preprocessing.medium}>".join(turns[0])], attachments)
        inputs = torch.cat([encoder_inputs(each, preprocessing) for each in attachments])
        return prompt.tokens, inputs, their_inputs(self.kind, turns, files, **options)

    def build(self, target, last, *overrides):
        return self.project.build_here(label := last.replace("*", target), *overrides)[label]


@pytest.fixture
def case(kind, tmp_path):
    model = save_tiny_with_encoder(tmp_path / "checkpoint", kind)
    write_config(tmp_path, cpu=CPU)
    return Case(kind, project := Project(tmp_path), model, save_media(tmp_path, kind), project.request().checkpoint)


def stock_answer(case, path, tokens, inputs, count):
    from executorch.extension.llm import runner

    text = [token for token in tokens if token >= 0]
    first = next(index for index, token in enumerate(tokens) if token < 0)
    medium = runner.make_audio_input(inputs) if case.kind == "voxtral" else runner.make_image_input(inputs[0])
    given = [runner.make_token_input(text[:first]), medium, runner.make_token_input(text[first:])]
    (tokenizer := case.project.folder / "shipped.json").write_text(case.checkpoint.tokenizer().json_text)
    stock, seen = runner.MultimodalRunner(str(path), str(tokenizer)), []
    config = runner.GenerationConfig(max_new_tokens=count, temperature=0.0, echo=False)
    stock.generate(given, config, seen.append)
    return "".join(seen)


@pytest.mark.parametrize("kind", sampled(CONFIGS, "idefics3", "llava", "voxtral"))
def test_the_float_file_matches_transformers_under_both_forms_of_positions(kind, case):
    default = "start_pos" if "llava" in kind else "cache_position"
    for form in (None, *{"start_pos", "cache_position"} - {default}):
        path = case.build("cpu", "lower * assembly", *[f"targets.cpu.positions={form}"] * bool(form)) / "model.pte"
        program, session = summarize(path), open_session(path)
        assert program.methods["text_decoder"].inputs[1].shape == [1 if (form or default) == "start_pos" else 160]
        assert runner_objections(program)["MultimodalRunner"] == []
        for turns in (ONE, TWO):
            tokens, inputs, theirs = case.prompt(turns)
            assert [PLACEHOLDER if token < 0 else token for token in tokens] == theirs["input_ids"][0].tolist()
            expected = case.model(**theirs).logits[0]
            session.reset()
            session.encoder.encode(inputs, case.checkpoint.preprocessing)
            for stop in (2, 7, len(tokens) - 2, len(tokens) - 1, len(tokens)):
                assert (session.feed(tokens[session.position : stop]) - expected[stop - 1]).abs().max() < 1e-3
        tokens, inputs, theirs = case.prompt(ONE)
        text = their_answer(case.model, case.checkpoint.tokenizer(), theirs, 6)
        assert stock_answer(case, path, tokens, inputs, 6) == text


@pytest.mark.parametrize("kind", ["idefics3"])
def test_a_split_picture_matches_transformers(kind, case):
    session = open_session(case.build("cpu", "lower * assembly") / "model.pte")
    tokens, inputs, theirs = case.prompt(ONE, do_image_splitting=True)
    assert len(session.encoder.encode(inputs, case.checkpoint.preprocessing)) == 4 * (3 * 3 + 1)
    assert (session.feed(tokens) - case.model(**theirs).logits[0, -1]).abs().max() < 1e-3


@pytest.mark.parametrize("kind", ["voxtral"])
def test_the_file_makes_the_features_of_a_sound_and_encodes_its_chunks_in_one_call(kind, case):
    program = load_program(case.build("cpu", "lower * assembly") / "model.pte")
    for file in case.files:
        expected = their_inputs(kind, ONE, [file])["input_features"]
        (features,) = program.load_method("forward").execute(
            [torch.from_numpy(soundfile.read(file, dtype="float32")[0])]
        )
        assert (features - expected).abs().max() < 1e-3
        (rows,) = program.load_method("audio_encoder").execute([features])
        assert (rows[0] - case.model.get_audio_features(expected).pooler_output).abs().max() < 1e-3


@pytest.mark.parametrize(("kind", "encoder"), sampled([("llava", "8da4w"), ("voxtral", "8da8w")], ("voxtral", "8da8w")))
def test_the_ladder_scores_the_encoder_apart_and_its_recipe_leaves_the_decoder_cached(kind, encoder, case):
    overrides = ("targets.cpu.quantization=8da8w", f"targets.cpu.encoder_quantization={encoder}")
    built = case.project.build_here("validate cpu gates", *overrides)
    verdict = Verdict.read(built["validate cpu gates"] / VERDICT_FILE)
    assert verdict.passed, verdict.message
    kl = {rung.name: rung.score.kl for rung in verdict.rungs if rung.score}
    assert 0 < kl["decoder"] < 0.1 and kl["media"] == pytest.approx(kl["encoder"] + kl["decoder"], rel=0.5)
    assert verdict.measurements.media.encoder_snr_db == pytest.approx({"8da4w": 29, "8da8w": 39}[encoder], abs=4)
    strict = judge(verdict.measurements, verdict.gates, encoder_max_kl=kl["encoder"] / 2)
    assert strict.cause == "encoder" and "encoder_quantization" in strict.message
    planned = case.project.request(*overrides).targets[0].file_bytes
    assert 0 <= planned - (built["lower cpu assembly"] / "model.pte").stat().st_size < 100_000
    again = case.project.build_here("lower cpu assembly", overrides[0], "targets.cpu.encoder_quantization=none")
    changed = {label for label, folder in again.items() if folder != built[label]}
    assert changed == {"quantize cpu encoder", "lower cpu encoder", "lower cpu assembly"}


@needs_npu()
@pytest.mark.parametrize(
    ("kind", "recipe"), sampled([("idefics3", "16a8w"), ("idefics3", "fp16")], ("idefics3", "16a8w"))
)
def test_the_emulator_follows_transformers_on_two_pictures(kind, recipe, case):
    write_config(case.project.folder, npu=NPU | {"quantization": recipe, "weight_sharing": recipe != "fp16"})
    built = case.project.build_here("validate npu gates" if recipe != "fp16" else "lower npu assembly")
    if recipe != "fp16":
        verdict = Verdict.read(built["validate npu gates"] / VERDICT_FILE)
        assert verdict.passed, verdict.message
    objections = runner_objections(summarize(built["lower npu assembly"] / "model.pte"))
    assert [name for name, reasons in objections.items() if not reasons] == ["qnn_multimodal_runner"]
    session = open_session(built.get("validate npu twin-assembly", built["lower npu assembly"]) / "model.pte")
    tokens, inputs, theirs = case.prompt(TWO)
    session.encoder.encode(inputs, case.checkpoint.preprocessing)
    actual = torch.cat([session.feed_all(tokens[:-1]), session.feed_all(tokens[-1:])])
    assert sqnr_db(case.model(**theirs).logits[0], actual) > 20
