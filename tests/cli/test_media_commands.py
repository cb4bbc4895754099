"""generate and inspect, on a bundle with an encoder and on files that pteline did not make."""

import json

import pytest
import torch
from torch import nn

from project import Project
from pteline.api.answering import Answerer, BareFile, OwnFile, Prompting
from pteline.errors import InputError
from pteline.model.reader import read_checkpoint
from pteline.runtime.generation import Sampling
from pteline.runtime.media_contracts import multimodal_objections
from pteline.runtime.program import summarize
from pteline.store.releases import find_bundle
from tiny import write_config
from tiny_media import new_model, save_media, save_tiny_with_encoder, their_answer, their_inputs

CONTEXT = 96


@pytest.fixture(scope="module")
def seeing(made_once):
    def build(folder):
        save_tiny_with_encoder(folder / "checkpoint", "idefics3")
        save_media(folder, "idefics3")
        write_config(folder, cpu={"backend": "xnnpack", "quantization": "none", "max_seq_len": CONTEXT})
        Project(folder).build_here("publish cpu")

    return Project(made_once("seeing", build))


def answer_here(project, prompts, count=4, **given):
    bundle = find_bundle(project.releases)
    where = {"model": bundle.folder / "model.pte", "folder": bundle.folder, "tokens": bundle.manifest.tokens}
    prompting = Prompting(prompts=prompts, **given)
    file = OwnFile(backend="xnnpack", context=CONTEXT, kv_updater=None, **where)
    return Answerer(file).answer(prompting, Sampling(max_new_tokens=count)).outputs


def test_generate_carries_the_position_through_turns_with_a_picture_in_each(seeing):
    arguments = ("--image", "0.png", "--image", "1.png", "--prompt", "A<image>", "--prompt", "<image>B", "--turns")
    first, second = seeing.json("generate", seeing.releases, *arguments, "--max-new-tokens", 5)["outputs"]
    model, tokenizer = new_model("idefics3"), read_checkpoint(seeing.folder / "checkpoint").tokenizer()
    files = [seeing.folder / name for name in ("0.png", "1.png")]
    opening = their_inputs("idefics3", [["A", ""]], files[:1])
    assert (first["text"], first["media_tokens"]) == (their_answer(model, tokenizer, opening, 5), 4)
    # The answer goes on as the tokens that were written, which its text need not spell again.
    whole, asked = their_inputs("idefics3", [["A", ""], [""], ["", "B"]], files), opening["input_ids"].shape[1]
    before, after = whole["input_ids"].tensor_split([asked], 1)
    ids = torch.cat([before, torch.tensor([first["tokens"]]), after], 1)
    whole = dict(whole) | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert (second["text"], second["prompt_tokens"]) == (their_answer(model, tokenizer, whole, 5), after.shape[1] + 1)


def test_without_marks_the_files_come_first_in_each_conversation(seeing):
    files = {"image": [seeing.folder / "0.png"]}
    plain, marked, last = answer_here(seeing, ["What?", "<image>What?", "What?<image>"], files=files)
    assert plain.tokens == marked.tokens != last.tokens


@pytest.mark.parametrize(
    ("prompts", "files", "options", "message"),
    [
        (["Hi"], {"image": ["0.png"] * 20}, {}, r"has \d+ tokens \(80 for 20 pictures, \d+ of text\).*context of 96"),
        (["<image><image>"], {"image": ["0.png"]}, {}, "2 <image> marks for 1 picture"),
        (["<image>"], {}, {}, "1 <image> mark for 0 pictures"),
        (["Hi"], {"audio": ["0.png"]}, {}, "--audio: this model takes text and pictures"),
        (["Hi"], {"image": ["none.png"]}, {}, "Cannot read .*none.png"),
        (["Hi"], {}, {"split_images": True}, "needs a picture"),
        (["Hi"] * 3, {}, {"turns": True, "count": 40}, r"\(\d+ from the turns before\)"),
    ],
)
def test_generate_refuses(prompts, files, options, message, seeing):
    files = {medium: [seeing.folder / name for name in names] for medium, names in files.items()}
    with pytest.raises(InputError, match=message):
        answer_here(seeing, prompts, files=files, **options)


def test_the_bundle_says_how_to_prepare_a_picture_and_which_positions_it_takes(seeing):
    described, bundle = seeing.json("inspect", seeing.releases), find_bundle(seeing.releases)
    assert described["positions"] == "cache_position" and described["runners"]["MultimodalRunner"]["accepts"]
    assert [(t["dtype"], t["shape"]) for t in described["methods"]["vision_encoder"]["inputs"]] == [
        ("uint8", [1, 3, 32, 32])
    ]
    preprocessing = json.loads((bundle.folder / "preprocessing.json").read_text())
    assert (preprocessing["tokens"], preprocessing["picture"]["side"], preprocessing["format_version"]) == (4, 32, 1)
    assert "the quantized encoder alone, on pictures" in (bundle.folder / "report.html").read_text()


class OthersEncoder(nn.Module):
    """It takes normalised floats without a batch."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(768, 8)

    def forward(self, picture):
        return 20 * self.linear(picture.reshape(1, 4, 768))


class OthersDecoder(nn.Module):
    def __init__(self, is_swapped=False):
        super().__init__()
        self.is_swapped, self.head, self.cache = is_swapped, nn.Linear(8, 512), nn.Buffer(torch.zeros(CONTEXT, 8))

    def forward(self, *inputs):
        embeddings, positions = inputs[:: -1 if self.is_swapped else 1]
        self.cache[positions] = embeddings[0]
        weights = (torch.arange(CONTEXT) <= positions[-1]) * torch.arange(CONTEXT).cos()
        return self.head((weights[:, None] * self.cache).sum(0, keepdim=True))


def export_as_others_do(path, names=("token_embedding", "text_decoder", "vision_encoder"), is_swapped=False):
    from executorch.exir import to_edge

    torch.manual_seed(0)
    modules = nn.Embedding(576, 8), OthersDecoder(is_swapped), OthersEncoder()
    length, order = torch.export.Dim("length", max=CONTEXT), -1 if is_swapped else 1
    calls = [
        ((torch.zeros(1, 3, dtype=torch.int64),), ({1: length},)),
        ((torch.zeros(1, 3, 8), torch.arange(3))[::order], (({1: length}, {0: length})[::order],)),
        ((torch.zeros(3, 32, 32),), None),
    ]
    methods = {
        name: torch.export.export(module.requires_grad_(False), inputs, dynamic_shapes=shapes)
        for name, module, (inputs, shapes) in zip(names, modules, calls, strict=True)
    }
    path.write_bytes(to_edge(methods, constant_methods={"get_max_seq_len": CONTEXT}).to_executorch().buffer)
    return modules


def test_generate_runs_a_file_that_someone_else_exported(seeing, tmp_path):
    embedding, decoder, encoder = export_as_others_do(path := tmp_path / "theirs.pte")
    theirs = their_inputs("idefics3", [["", "What?"]], [seeing.folder / "0.png"])
    ids, expected = theirs["input_ids"], []
    for _ in range(4):
        x = embedding(ids).masked_scatter((ids == 512)[..., None], encoder(theirs["pixel_values"][0, 0]))
        expected.append(int(decoder(x, torch.arange(ids.shape[1])).argmax()))
        ids = torch.cat([ids, torch.tensor([expected[-1:]])], 1)
    arguments = ("--image", "0.png", "--prompt", "What?", "--max-new-tokens", 4, "--model", "checkpoint")
    assert seeing.json("generate", path, *arguments)["outputs"][0]["tokens"] == expected

    with pytest.raises(InputError, match="Name the file's checkpoint with --model"):
        Answerer(BareFile(model=path, folder=tmp_path))


def test_inspect_refuses_swapped_arguments_and_old_names_and_says_which(tmp_path):
    export_as_others_do(tmp_path / "swapped.pte", is_swapped=True)
    error = Project(tmp_path).call("inspect", "swapped.pte", expect=2).stderr
    assert "the arguments of text_decoder are swapped" in error and "old name" not in error
    export_as_others_do(tmp_path / "old.pte", ("token_embedding", "text_model", "image_encoder"))
    assert multimodal_objections(summarize(tmp_path / "old.pte")) == [
        "'image_encoder' is an old name, and the method must be called 'vision_encoder'",
        "'text_model' is an old name, and the method must be called 'text_decoder'",
    ]
