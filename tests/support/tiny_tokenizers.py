"""Small tokenizers that have the traits of real families', saved by transformers. The templates are model-written."""

import io
import json
from functools import cache

import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pteline.data.samples import text_source
from tiny import edit_json

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TAGS = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}<|assistant|>\n"
PHI_4 = (
    "{% for m in messages %}<|im_start|>{{ m.role }}<|im_sep|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant<|im_sep|>{% endif %}"
)
GEMMA = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
LLAMA_3 = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nToday: {{ strftime_now('%d %b %Y') }}<|eot_id|>"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>\n\n{% endif %}"
)
GRANITE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}<|end_of_text|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _lines():
    return [line for s in text_source([], "calibration").samples[:80] if isinstance(s, str) for line in s.splitlines()]


@cache
def sentencepiece_model():
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_lines()),
        model_writer=(model := io.BytesIO()),
        vocab_size=490,
        character_coverage=0.99,
        remove_extra_whitespaces=False,
        num_threads=1,
        **settings,
    )
    return model.getvalue()


@cache
def _byte_level():
    """Its id 0 is "!", as Qwen's and Llama 3's is."""
    tokenizer, bytes_ = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_WORDS), "isolated"), bytes_])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=490, initial_alphabet=bytes_.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(_lines(), trainer)
    return tokenizer.to_str()


def with_only(folder, content, **settings):
    (folder / "tokenizer.json").unlink(missing_ok=True)
    (folder / "tokenizer.model").write_bytes(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _save(folder, theirs, template, stops):
    theirs.chat_template = template
    for path in folder.glob("tokenizer*"):
        path.unlink()
    theirs.save_pretrained(folder)
    edit_json(folder / "generation_config.json", eos_token_id=theirs.convert_tokens_to_ids(stops))
    return folder


def _generic(folder, tokenizer, tags, template, stops, bos=None, **flags):
    tokenizer.add_special_tokens([AddedToken(tag, **{"normalized": False} | flags) for tag in tags])
    if bos:
        start = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = processors.TemplateProcessing(single=f"{bos} $A", special_tokens=start)
    theirs = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos, eos_token=stops[0])
    return _save(folder, theirs, template, stops)


def _of_class(folder, **settings):
    with_only(folder, sentencepiece_model(), tokenizer_class="LlamaTokenizer", add_bos_token=True, **settings)
    return AutoTokenizer.from_pretrained(folder)


def _before_metaspace(folder):
    tokenizer = _of_class(folder).backend_tokenizer
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None
    return tokenizer


def llama_2(folder, tags=(), template=INST, stops=("</s>",), **flags):
    """A space goes before each stretch of text, and the decoder has Strip."""
    return _generic(folder, _before_metaspace(folder), tags, template, list(stops), "<s>", **flags)


def mistral(folder, tags=(), template=INST, stops=("</s>",), legacy=False, **flags):
    """A space goes only before the first stretch, by Metaspace."""
    theirs = _of_class(folder, legacy=legacy)
    theirs.add_tokens([AddedToken(tag, special=True, normalized=False, **flags) for tag in tags])
    return _save(folder, theirs, template, list(stops))


def mistral_chatml(folder, **options):
    return mistral(folder, ["<|im_start|>", "<|im_end|>"], CHATML, ["<|im_end|>"], **options)


def gemma(folder):
    """Its runs of spaces are both merges and added tokens, and its last token is for pictures."""
    tokenizer = _before_metaspace(folder)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    content, runs = json.loads(tokenizer.to_str()), ["▁" * 2, "▁" * 4, "▁" * 8]
    for run in runs:
        content["model"]["vocab"].setdefault(run, len(content["model"]["vocab"]))
        content["model"]["merges"].append([run[: len(run) // 2]] * 2)
    tokenizer = Tokenizer.from_str(json.dumps(content))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (*runs, "\n\n", "<table>")])
    tags = ["<start_of_turn>", "<end_of_turn>", *(f"<unused{n}>" for n in range(510 - tokenizer.get_vocab_size()))]
    return _generic(folder, tokenizer, [*tags, "<image_soft_token>"], GEMMA, ["</s>", "<end_of_turn>"], "<s>")


def byte_level(folder, tags, template, stops, **options):
    return _generic(folder, Tokenizer.from_str(_byte_level()), tags, template, stops, **options)


def qwen(folder):
    stops = ["<|im_end|>", "<|endoftext|>"]
    return byte_level(folder, ["<|im_start|>", *stops], CHATML, stops)


def phi_4(folder, template=PHI_4):
    tags = ["<|im_start|>", "<|im_sep|>", "<|im_end|>"]
    return byte_level(folder, tags, template, tags[-1:], lstrip=True, rstrip=True)


def llama_3(folder):
    stops, bos = ["<|eot_id|>", "<|end_of_text|>"], "<|begin_of_text|>"
    return byte_level(folder, [bos, "<|start_header_id|>", "<|end_header_id|>", *stops], LLAMA_3, stops, bos=bos)


def granite(folder):
    return byte_level(folder, ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"], GRANITE, ["<|end_of_text|>"])
