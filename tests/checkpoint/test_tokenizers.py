"""Each kind of tokenizer: ExecuTorch's reading of the file that ships must be transformers' of the checkpoint's."""

import base64
import json
from functools import partial

import pytest
import sentencepiece
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from pytorch_tokenizers import CppHFTokenizer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

import tiny_tokenizers as families
from pteline.checkpoint.source import ModelSource
from pteline.errors import InputError
from pteline.evaluation.text_check import checked_frontend, tokenizer_check
from pteline.model.reader import read_checkpoint
from tiny import edit_json, save_tiny
from tiny_tokenizers import CHATML, TAGS, sentencepiece_model, with_only

TEXTS = ["Hello world", " One space", "     five, and  two  1234\n\n\tx ", "Grüße 日本 🙂", "users\nsystem"]
PHI_3_TAGS = [f"<|{tag}|>" for tag in ("system", "user", "assistant", "tool", "end")]
# The first group is exact on plain text too.
EXACT = {
    "llama 2": families.llama_2,
    "mistral": families.mistral,
    "mistral with chatml": families.mistral_chatml,
    "mistral, legacy, with chatml": partial(families.mistral_chatml, legacy=True),
    "phi-3": partial(families.llama_2, tags=PHI_3_TAGS, template=TAGS, stops=["<|end|>"], rstrip=True),
    "phi-3 with metaspace": partial(families.mistral, tags=PHI_3_TAGS, template=TAGS, stops=["<|end|>"], rstrip=True),
    "gemma": families.gemma,
    "qwen": families.qwen,
    "llama 3": families.llama_3,
}
FAMILIES = EXACT | {
    "phi-4": families.phi_4,
    "phi-4's tags in chatml": partial(families.phi_4, template=CHATML),
    "mistral with chatml that swallows": partial(families.mistral_chatml, lstrip=True, rstrip=True),
    "mistral with tags before the content": partial(
        families.mistral, tags=PHI_3_TAGS, template=TAGS.replace("\n", ""), stops=["<|end|>"]
    ),
}


def shipped(model, out):
    """The checkpoint as `plan` reads it, and ExecuTorch's tokenizer with the files that would ship."""
    checkpoint = read_checkpoint(model, checked_frontend)
    checkpoint.tokenizer().write(out)
    (stock := CppHFTokenizer()).load(str(out / "tokenizer.json"))
    return checkpoint, stock


def streamed(stock, tokens):
    def piece(token):
        try:
            return stock.decode(token).encode()
        except UnicodeDecodeError as error:
            return error.object

    return b"".join(map(piece, tokens)).decode()


def edit_tokenizer(folder, **parts):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("family", FAMILIES)
def test_conversations_get_the_ids_of_transformers_whatever_people_write(family, checkpoint, tmp_path):
    theirs = AutoTokenizer.from_pretrained(FAMILIES[family](checkpoint))
    ours, stock = shipped(checkpoint, tmp_path)
    host, app = ours.tokenizer(), AutoTokenizer.from_pretrained(tmp_path)
    words = st.lists(st.sampled_from([*TEXTS, " ", "    ", "\n", "\n\n", "\u00a0", "user", "<table>"]), max_size=3)
    turn = st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "user", "assistant", "tool"]), "content": words.map("".join)}
    )

    @given(st.lists(turn.filter(lambda turn: turn["content"].strip()), min_size=1, max_size=4))
    def check(messages):
        text = theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert stock.encode(text) == host.encode(text) == expected
        assert app.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == expected

    check()
    if family in EXACT:
        for text in TEXTS:
            assert host.encode_prompt(text, raw=True) == stock.encode(text, 1) == theirs(text)["input_ids"]
    assert any("Text without the chat template" in warning for warning in ours.warnings) == (
        family not in EXACT or "phi-3" in family
    )


@pytest.mark.parametrize("family", ["llama 2", "mistral", "gemma", "qwen"])
def test_a_runner_streams_spaces_and_bytes(family, checkpoint, tmp_path):
    theirs, text = AutoTokenizer.from_pretrained(FAMILIES[family](checkpoint)), "Once upon a time,    日本 🙂\n"
    ours, stock = shipped(checkpoint, tmp_path)
    tokens = theirs.encode(text, add_special_tokens=False)
    assert streamed(stock, tokens) == ours.tokenizer().decode(tokens) in (text, f" {text}")


@pytest.mark.parametrize("family", ["llama 2", "qwen", "llama 3"])
def test_a_tokenizer_that_executorch_follows_everywhere_gets_no_warning(family, checkpoint, tmp_path):
    assert shipped(FAMILIES[family](checkpoint), tmp_path)[0].warnings == []


def test_what_cannot_be_respelled_outside_the_template_is_a_warning_that_names_the_token(checkpoint, tmp_path):
    theirs = AutoTokenizer.from_pretrained(families.qwen(checkpoint))
    theirs.add_tokens([AddedToken("<mask>", lstrip=True), AddedToken("zebra", single_word=True), "<fine>"])
    theirs.save_pretrained(checkpoint)
    (warning,) = shipped(checkpoint, tmp_path)[0].warnings
    assert "beside <mask>, zebra can" in warning and "lstrip on <mask>; single_word on zebra" in warning


def test_what_cannot_be_respelled_in_a_conversation_is_refused_by_name(checkpoint, tmp_path):
    families.llama_2(checkpoint, ["<|im_start|>", "<|im_end|>"], CHATML, normalized=True)
    with pytest.raises(InputError, match=r"where transformers gives .*normalized on <\|im_start\|>, <\|im_end\|>"):
        shipped(checkpoint, tmp_path)


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"normalizer": normalizers.Sequence([normalizers.NFC(), normalizers.NFKC()])}, "load the normalizer NFKC,"),
        ({"pre_tokenizer": pre_tokenizers.Whitespace()}, "load the pre_tokenizer Whitespace,"),
        ({"decoder": None}, "a runner streams .* where transformers writes"),
        ({"model": models.Unigram([("a", -1.0)], 0)}, r"tokenizer\.json is a Unigram tokenizer"),
    ],
)
def test_a_step_that_executorch_lacks_is_refused_by_name(parts, words, checkpoint, tmp_path):
    edit_tokenizer(checkpoint, **parts)
    with pytest.raises(InputError, match=words):
        shipped(checkpoint, tmp_path)


def test_a_special_token_past_the_embedding_is_left_out_unless_a_prompt_needs_it(checkpoint, tmp_path):
    assert len(AutoTokenizer.from_pretrained(families.gemma(checkpoint))) == 513
    ours, stock = shipped(checkpoint, tmp_path)
    assert stock.vocab_size() == 512 and max(stock.encode("<image_soft_token>")) < 512
    assert ["no row for <image_soft_token>" in warning for warning in ours.warnings] == [True]
    (checkpoint / "chat_template.jinja").write_text("<image_soft_token>{{ messages[0].content }}")
    with pytest.raises(InputError, match=r"513 tokens, but the embedding has 512 rows.*resize_token_embeddings"):
        shipped(checkpoint, tmp_path)


def test_all_that_goes_before_a_text_is_kept_and_an_eos_after_it_is_not(checkpoint, tmp_path):
    around = processors.TemplateProcessing(single="<s> </s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    edit_tokenizer(checkpoint, post_processor=around)
    ours, stock = shipped(checkpoint, tmp_path)
    *expected, last = AutoTokenizer.from_pretrained(checkpoint)("Hello")["input_ids"]
    assert ours.tokenizer().encode_prompt("Hello", raw=True) == stock.encode("Hello", 1) == expected and last == 1
    assert ["puts </s> after every text" in warning for warning in ours.warnings] == [True]


def test_the_tokenizers_class_decides_where_it_differs_from_its_file(checkpoint, tmp_path):
    families.llama_2(checkpoint, ["<|im_start|>", "<|im_end|>"], CHATML)
    edit_json(checkpoint / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    text, by_file = "<|im_start|>system\nHi", Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    expected = AutoTokenizer.from_pretrained(checkpoint)(text)["input_ids"]
    assert shipped(checkpoint, tmp_path)[1].encode(text, 1) == expected != by_file.encode(text).ids


def test_a_bare_sentencepiece_model_under_any_name_gives_the_ids_of_sentencepiece(checkpoint, tmp_path):
    (path := tmp_path / "vocabulary.json").write_bytes(sentencepiece_model())
    (checkpoint / "tokenizer_config.json").unlink()
    ours, stock = shipped(ModelSource(source=str(checkpoint), tokenizer=str(path)), tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model())
    for text in TEXTS:
        tokens = ours.tokenizer().encode_prompt(text, raw=True)
        assert tokens == stock.encode(text, 1) == theirs.encode(text, add_bos=True)
        assert streamed(stock, tokens[1:]) == f" {text}"
    assert ours.tokens.bos_id == 1


def test_a_sentencepiece_model_of_a_class_gives_the_ids_of_that_class(checkpoint, tmp_path):
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "add_bos_token": True}
    with_only(checkpoint, sentencepiece_model(), **settings, chat_template=families.INST)
    theirs, stock = AutoTokenizer.from_pretrained(checkpoint), shipped(checkpoint, tmp_path)[1]
    for text in [*TEXTS, "<s>[INST] Hi [/INST] Ho</s>[INST] Hi"]:
        assert stock.encode(text, 1) == theirs(text)["input_ids"]


def test_a_tokenizer_with_nfc_keeps_its_accents_in_executorch(checkpoint, tmp_path):
    edit_tokenizer(checkpoint, normalizer=normalizers.NFC())
    (ours, stock), text = shipped(checkpoint, tmp_path), "Größe, señor, 한국어"
    assert stock.encode(text) == AutoTokenizer.from_pretrained(checkpoint)(text)["input_ids"]
    assert ["compose it to NFC first" in warning for warning in ours.warnings] == [True]


def test_a_tiktoken_file_gives_the_ids_of_tiktoken_and_llama_3s_stop_tokens(tmp_path):
    folder = save_tiny(tmp_path / "model", vocab_size=768, eos_token_id=None)
    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    ranks = {bytes(map(alphabet.get, token)): number - 2 for token, number in vocabulary.items() if number > 1}
    with_only(folder, b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    checkpoint, stock = shipped(folder, tmp_path)
    ours = checkpoint.tokenizer()
    theirs = tiktoken.Encoding("tiny", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={})
    for text in TEXTS:
        assert ours.encode_prompt(text, raw=True) == stock.encode(text, 1) == [510, *theirs.encode(text)]
    assert ours.encode("<|start_header_id|><|eot_id|>") == [516, 519] and ours.size == 766
    assert ours.settings.stop_ids == [511, 518, 519]


def test_validate_fails_if_the_file_that_would_ship_gives_other_ids(checkpoint, tmp_path):
    probes = shipped(checkpoint, tmp_path)[0].frontend.probes
    assert tokenizer_check(probes, tmp_path).passed
    edit_tokenizer(tmp_path, model=models.BPE(Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab(), []))
    check = tokenizer_check(probes, tmp_path)
    assert (check.passed, check.cause) == (False, "tokenizer")


def test_a_token_that_only_the_tokenizers_config_adds_ships_too(tmp_path):
    folder = save_tiny(tmp_path / "model", vocab_size=520)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"512": {"content": "<tool>", "special": True}})
    assert shipped(folder, tmp_path)[1].encode("<tool>") == [512]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_prompts_are_encoded_as_transformers_does_with_one_bos_or_none(adds_bos, tmp_path):
    folder = save_tiny(tmp_path, adds_bos=adds_bos)
    ours, theirs = read_checkpoint(folder).tokenizer(), AutoTokenizer.from_pretrained(folder)
    chat = theirs.apply_chat_template([{"role": "user", "content": "{{ 2 + 2 }} é"}], add_generation_prompt=True)
    assert ours.encode_prompt("{{ 2 + 2 }} é", raw=False) == chat["input_ids"]
    assert ours.encode_prompt("Hello", raw=True) == theirs("Hello")["input_ids"]
    assert ours.encode_prompt("<s>Hello", raw=True).count(0) == 1


def test_a_saved_truncation_setting_does_not_cut_text(checkpoint):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(checkpoint / "tokenizer.json", truncation=truncation)
    assert len(read_checkpoint(checkpoint, checked_frontend).tokenizer().encode("many words " * 20)) > 20
