"""Encoders with trained weights. Run with `make test-real`."""

import json
import re
from pathlib import Path

import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image

from project import ROOT, Project
from pteline.media.synthesis import synthesized_sound
from pteline.runtime.session import load_program
from tiny import write_config
from tiny_media import RATE, new_model, their_processor

pytestmark = pytest.mark.real

SHIPPED = ROOT / "configs" / "smolvlm-256m.yaml"


def photographs():
    """Those that two libraries ship, with what a description must name."""
    import sklearn.datasets

    folder = Path(sklearn.datasets.__file__).with_name("images")
    return {
        Path(get_sample_data("grace_hopper.jpg", asfileobj=False)): "military|glasses",
        folder / "flower.jpg": "flower",
        folder / "china.jpg": "tower|pagoda|building|temple",
    }


def test_smolvlm_describes_photographs_in_the_stock_runner(real_workspace, tmp_path):
    from transformers import Idefics3ImageProcessorPil

    questions = ("Can you describe this image?", "What stands out here, and why?", "Write a detailed caption.")
    rows = [{"prompt": question, "files": [str(path)]} for path in photographs() for question in questions]
    (data := tmp_path / "photographs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ("run", SHIPPED, "--target", "cpu", "--set", f"validation.data={data}")
    target = Project(tmp_path).json(*arguments, timeout=3 * 3600)["targets"]["cpu"]
    assert target["status"] == "published" and target["metrics"]["kl"] <= 0.15

    load_program(model := Path(target["bundle"], "model.pte"))  # registers the kernels
    from executorch.extension.llm import runner

    processor = Idefics3ImageProcessorPil.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    for path, words in photographs().items():
        options = {"do_image_splitting": False, "do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
        inputs = [
            runner.make_text_input("<|im_start|>User:<fake_token_around_image><global-img>"),
            runner.make_image_input(processor(Image.open(path), **options).pixel_values[0, 0].byte().contiguous()),
            runner.make_text_input(f"<fake_token_around_image>{questions[0]}<end_of_utterance>\nAssistant:"),
        ]
        pieces, config = [], runner.GenerationConfig(max_new_tokens=40, temperature=0.0, echo=False)
        runner.MultimodalRunner(str(model), str(model.with_name("tokenizer.json"))).generate(
            inputs, config, pieces.append
        )
        assert [each for each in photographs().values() if re.search(each, "".join(pieces))] == [words]


def test_the_audio_encoder_computes_whisper_tinys(tmp_path):
    from transformers import WhisperFeatureExtractor, WhisperModel

    whisper = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.requires_grad_(False)
    extractor = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    tower = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 4, "num_attention_heads": 6}
    model = new_model("voxtral", audio_config=tower | {"num_mel_bins": 80})
    model.model.audio_tower.load_state_dict(whisper.state_dict())
    (projector := model.model.multi_modal_projector).linear_1.weight.mul_(0.2)  # so that its results are about 1
    for part in (model, extractor, their_processor("voxtral")[1]):
        part.save_pretrained(tmp_path / "checkpoint")
    write_config(tmp_path, cpu={"backend": "xnnpack", "quantization": "none"})
    program = load_program(Project(tmp_path).build_here("lower cpu assembly")["lower cpu assembly"] / "model.pte")

    samples = synthesized_sound(0, 7, RATE, 20 * RATE)
    theirs = extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    expected = projector(whisper(theirs).last_hidden_state.reshape(1, -1, 1536))
    (actual,) = program.load_method("audio_encoder").execute(
        program.load_method("forward").execute([torch.tensor(samples)])
    )
    assert expected.std() > 0.5 and (actual - expected).abs().max() < 1e-3
