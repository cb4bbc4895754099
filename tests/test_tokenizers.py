"""Each kind of tokenizer: its own library, transformers and ExecuTorch must agree with the file that ships."""

import base64
import io
import json
from datetime import datetime

import pytest
import sentencepiece
import tiktoken
from tokenizers import AddedToken, Tokenizer, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode

from pteline.checkpoint.reader import read_checkpoint
from pteline.checkpoint.source import ModelSource
from pteline.data.samples import text_source
from pteline.errors import InputError
from pteline.evaluation.token_probes import tokenizer_check, write_probes
from pteline.runtime.stock import stock_token_ids
from tiny import edit_json, save_tiny

TEXTS = ["Hello world", " One space", "     five, and  two  1234\n\n\tx ", "Grüße 日本 🙂"]
INST = "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"  # noqa: E501
TAGS = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>\n"
CHAT = [{"role": role, "content": f"A turn of the {role}."} for role in ("user", "assistant", "user")]


@pytest.fixture(scope="module")
def pieces():
    lines = [line for s in text_source([], "calibration").samples[:80] if isinstance(s, str) for line in s.splitlines()]
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=(model := io.BytesIO()),
        vocab_size=500,
        character_coverage=0.99,
        remove_extra_whitespaces=False,
        num_threads=1,
        **settings,
    )
    return model.getvalue()


def with_only(folder, content, **settings):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def shipped(model, out):
    """The tokenizer as validate sees it, and a function that gives ExecuTorch's ids."""
    checkpoint = read_checkpoint(model)
    write_probes(out, checkpoint, ours := checkpoint.tokenizer())
    assert (check := tokenizer_check(out)).passed, check.detail
    return ours, lambda text, bos=False: stock_token_ids(out / "tokenizer.json", [(text, bos)])[0]


def test_a_bare_sentencepiece_model_under_any_name_gives_the_ids_of_sentencepiece(pieces, checkpoint, tmp_path):
    (tmp_path / "vocabulary.json").write_bytes(pieces)
    ours, stock = shipped(ModelSource(source=str(checkpoint), tokenizer=str(tmp_path / "vocabulary.json")), tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(model_proto=pieces)
    for text in TEXTS:
        assert ours.encode_prompt(text, raw=True) == stock(text, bos=True) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text
    assert (ours.settings.bos_id, ours.settings.stop_ids) == (1, [1, 2])


@pytest.mark.parametrize(
    "form", ["tokenizer.model", "tokenizer.json", "tags that swallow a line end", "tags before the content"]
)
def test_a_tokenizer_with_metaspace_is_respelled_to_give_the_ids_of_transformers(form, pieces, checkpoint, tmp_path):
    with_only(
        checkpoint, pieces, tokenizer_class="LlamaTokenizer", legacy=False, add_bos_token=True, chat_template=INST
    )
    theirs = AutoTokenizer.from_pretrained(checkpoint)
    if form.startswith("tags"):
        theirs.add_tokens([AddedToken(f"<|{tag}|>", rstrip=True, special=True) for tag in ("user", "assistant", "end")])
        theirs.chat_template = TAGS if "swallow" in form else TAGS.replace("\n", "")
    if form != "tokenizer.model":
        theirs.save_pretrained(checkpoint)
        with pytest.raises(RuntimeError):
            stock_token_ids(checkpoint / "tokenizer.json", [])
    ours, stock = shipped(checkpoint, tmp_path)
    chat = ours.render_chat(CHAT, ask_reply=True, now=datetime.now())
    assert ours.encode(chat) == stock(chat) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for text in [f" {text}" for text in TEXTS] if form == "tags before the content" else TEXTS:
        assert ours.encode_prompt(text, raw=True) == stock(text, bos=True) == theirs(text)["input_ids"]
    assert ours.encode_prompt("Hi", raw=False).count(1) == (not form.startswith("tags"))


def test_a_tokenizer_with_nfc_keeps_its_accents_in_executorch(checkpoint, tmp_path):
    theirs, text = Tokenizer.from_file(str(path := checkpoint / "tokenizer.json")), "Größe, señor, 한국어"
    theirs.normalizer = normalizers.NFC()
    theirs.save(str(path))
    ours, stock = shipped(checkpoint, tmp_path)
    assert ours.encode(text) == stock(text) == theirs.encode(text, add_special_tokens=False).ids
    assert stock(text) != stock_token_ids(path, [(text, False)])[0]


def test_phi_3s_tokenizer_whose_tags_swallow_a_line_end_gives_the_ids_of_transformers(pieces, checkpoint, tmp_path):
    with_only(checkpoint, pieces)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(checkpoint).backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    tokenizer.add_special_tokens([AddedToken(f"<|{tag}|>", rstrip=True) for tag in ("user", "assistant", "end")])
    tokenizer.save(str(checkpoint / "tokenizer.json"))
    (checkpoint / "chat_template.jinja").write_text(TAGS)
    ours, stock = shipped(checkpoint, tmp_path)
    chat = ours.render_chat(CHAT, ask_reply=True, now=datetime.now())
    assert stock(chat) == tokenizer.encode(chat, add_special_tokens=False).ids
    assert stock(chat) != stock_token_ids(checkpoint / "tokenizer.json", [(chat, False)])[0]


def test_a_tiktoken_file_gives_the_ids_of_tiktoken_and_llama_3s_stop_tokens(tmp_path):
    folder, alphabet = save_tiny(tmp_path / "model", vocab_size=768), {c: b for b, c in bytes_to_unicode().items()}
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    ranks = {bytes(map(alphabet.get, token)): number - 2 for token, number in vocabulary.items() if number > 1}
    with_only(folder, b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()))
    ours, stock = shipped(folder, tmp_path)
    theirs = tiktoken.Encoding("tiny", pat_str=TikTokenConverter().pattern, mergeable_ranks=ranks, special_tokens={})
    for text in TEXTS:
        assert ours.encode_prompt(text, raw=True) == stock(text, bos=True) == [510, *theirs.encode(text)]
    assert ours.encode("<|start_header_id|><|eot_id|>") == [516, 519] and ours.size == 766
    assert ours.settings.stop_ids == [1, 511, 518, 519]


def test_the_check_fails_where_executorch_gives_other_ids(checkpoint, tmp_path):
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    tokenizer.model = models.BPE(tokenizer.get_vocab(), [])
    shipped(checkpoint, tmp_path)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    check = tokenizer_check(tmp_path)
    assert (check.passed, check.cause) == (False, "tokenizer") and "where transformers gives" in check.detail


def test_a_tokenizer_that_is_not_bpe_is_refused(checkpoint):
    Tokenizer(models.Unigram([("a", -1.0)], 0)).save(str(checkpoint / "tokenizer.json"))
    with pytest.raises(InputError, match=r"tokenizer\.json is a Unigram tokenizer"):
        read_checkpoint(checkpoint)


def test_a_token_that_only_the_tokenizers_config_adds_ships_too(tmp_path):
    folder = save_tiny(tmp_path / "model", vocab_size=520)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"512": {"content": "<tool>", "special": True}})
    assert shipped(folder, tmp_path)[1]("<tool>") == [512]


def test_stop_ids_are_the_union_of_every_source(checkpoint):
    edit_json(checkpoint / "config.json", eos_token_id=7)
    edit_json(checkpoint / "generation_config.json", eos_token_id=[8, 9])
    assert read_checkpoint(checkpoint).tokens.stop_ids == [1, 7, 8, 9]


@pytest.mark.parametrize("adds_bos", [True, False])
def test_prompts_are_encoded_as_transformers_does_with_one_bos_or_none(adds_bos, project):
    folder = save_tiny(project.folder / "checkpoint", adds_bos=adds_bos)
    request, theirs = project.request(), PreTrainedTokenizerFast.from_pretrained(folder)
    ours, (target,) = request.checkpoint.tokenizer(), request.targets
    chat = theirs.apply_chat_template([{"role": "user", "content": "{{ 2 + 2 }} é"}], add_generation_prompt=True)
    assert ours.encode_prompt("{{ 2 + 2 }} é", raw=False) == chat["input_ids"]
    assert ours.encode_prompt("Hello", raw=True) == theirs("Hello")["input_ids"]
    assert ours.encode_prompt("<s>Hello", raw=True).count(0) == 1
    assert ("--num_bos=1" in target.backend.runner(target.options, request.checkpoint).command) == adds_bos


def test_the_templates_own_file_wins_and_a_template_without_a_system_role_gets_its_text_in_the_first_turn(checkpoint):
    (checkpoint / "chat_template.jinja").write_text(
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
        "{% generation %}{{ messages[0].content }}{% endgeneration %}"
    )
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert (
        read_checkpoint(checkpoint).tokenizer().render_chat(chat, ask_reply=False, now=datetime.now())
        == "Be brief.\n\nHi"
    )


def test_a_saved_truncation_setting_does_not_cut_text(checkpoint):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(checkpoint / "tokenizer.json", truncation=truncation)
    assert len(read_checkpoint(checkpoint).tokenizer().encode("many words " * 20)) > 20


def test_a_template_cannot_reach_python(checkpoint):
    (checkpoint / "chat_template.jinja").write_text("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(InputError, match=r"chat template failed.*unsafe"):
        read_checkpoint(checkpoint).tokenizer().render_chat([], ask_reply=True, now=datetime.now())
