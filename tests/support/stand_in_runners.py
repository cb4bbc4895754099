"""Stand-ins for the two Android programs. They execute the pushed file, and refuse a flag that the real ones lack.

`llama_main` is ExecuTorch's own TextLLMRunner, which does the printing. `qnn_llama_runner` runs on the emulator, and
has the real one's faults. Tests hold the two to the same results where TEST_QNN_RUNNER names the real one.
"""

import argparse
import json
import struct
import sys
import time
from pathlib import Path

from pteline.runtime.kernels import load_kernels
from pteline.runtime.stock_tokenizer import StockTokenizer

VERSION_STOPS = {
    **dict.fromkeys(["llama2", "granite", "qwen2_5"]),
    **dict.fromkeys(["qwen3", "smollm2_135m", "smollm3"], "<|im_end|>"),
    **dict.fromkeys(["gemma", "gemma2", "gemma3"], "<end_of_turn>"),
    "gemma4": "<turn|>",
    **{"llama3": "<|eot_id|>", "phi_4_mini": "<|end|>", "codegen": "<|endoftext|>", "glm": "<|user|>"},
}


def flags(switch, **defaults):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, default in {"model_path": "", "tokenizer_path": "", "seq_len": 128, **defaults}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument(f"--{switch}", action="store_true")
    return parser.parse_args()


def llama_main():
    given = flags("ignore_eos", prompt="", prompt_file="", max_new_tokens=-1, num_bos=0, temperature=0.8)
    load_kernels()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    length = {"seq_len": given.seq_len} if given.max_new_tokens == -1 else {"max_new_tokens": given.max_new_tokens}
    config = GenerationConfig(temperature=given.temperature, num_bos=given.num_bos, **length)
    prompt = Path(given.prompt_file).read_bytes().decode() if given.prompt_file else given.prompt
    TextLLMRunner(given.model_path, given.tokenizer_path).generate(prompt, config)


def qnn_stops(tokenizer, version):
    """It never reads the model's. A tag that this vocabulary lacks makes it stop at the tag's first piece."""
    own = VERSION_STOPS[version]
    return {tokenizer.eos_id, *(tokenizer.encode(own, starts_a_text=False)[:1] if own else [])}


def qnn_llama_runner():
    settings = {
        "decoder_model_version": "llama2",
        "eval_mode": 1,
        "temperature": 0.0,
        "ngram": 0,
        "window": 0,
        "gcap": 0,
    }
    given = flags("shared_buffer", tokenized_prompt="", output_path="outputs.txt", **settings)
    import torch

    from pteline.backends.qnn.sdk import load_sdk
    from pteline.runtime.session import open_session

    load_kernels()
    load_sdk()
    tokenizer = StockTokenizer(Path(given.tokenizer_path))
    prompt = [token for (token,) in struct.iter_unpack("<Q", Path(given.tokenized_prompt).read_bytes())]
    stops, stats = qnn_stops(tokenizer, given.decoder_model_version), {"prompt_tokens": len(prompt)}

    def stamp(*names):
        stats.update({f"{name}_ms": time.time_ns() // 1_000_000 for name in names})

    def sample(logits):
        codes = logits.double() / session.model.logits_scale  # it never dequantizes
        return int((codes / given.temperature).softmax(0).multinomial(1) if given.temperature else codes.argmax())

    stamp("model_load_start")
    session = open_session(Path(given.model_path), model_mode=("kv", "hybrid", "lookahead")[given.eval_mode])
    if shape := session.model.lookahead:  # the real one checks nothing, and answers wrongly or crashes
        assert (given.eval_mode, given.ngram, given.window, given.gcap) == (2, shape.ngram, shape.window, shape.gcap)
    assert len(prompt) < given.seq_len and len(prompt) <= session.longest_stock_prompt
    stamp("model_load_end", "inference_start")
    try:
        tokens = [sample(session.feed(prompt))]
    except RuntimeError:  # it goes on as if nothing had happened
        print("[ERROR] [Qnn ExecuTorch]: QNN graph failed in execution", file=sys.stderr)
        tokens, session.position = [sample(torch.zeros(1))], len(prompt)
    stamp("prompt_eval_end", "first_token")
    while session.position < min(given.seq_len, session.context) - 1 and not stops & set(tokens[1:]):
        tokens.append(sample(session.feed(tokens[-1:])))
    stamp("inference_end")
    if shape:
        print(f"Lookahead Decoding: n_generated = {len(tokens) - 1} / n_accept = {session.accepted}", file=sys.stderr)
    Path(given.output_path).write_bytes(given.tokenized_prompt.encode() + b"".join(map(tokenizer.piece, tokens)))
    print("PyTorchObserver", json.dumps(stats | {"generated_tokens": len(tokens) - 1}))


if __name__ == "__main__":
    {"llama_main": llama_main, "qnn_llama_runner": qnn_llama_runner}[sys.argv.pop(1)]()
