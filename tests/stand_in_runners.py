"""Stand-ins for the two Android programs. They execute the pushed file, and refuse a flag that the real ones lack.

`llama_main` is ExecuTorch's own TextLLMRunner, which does the printing. `qnn_llama_runner` runs on the emulator.
"""

import argparse
import json
import struct
import sys
import time
from pathlib import Path

from pteline.runtime.kernels import load_kernels


def flags(switch, **types):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name, kind in {"model_path": str, "tokenizer_path": str, "temperature": float, **types}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument(f"--{switch}", action="store_true")
    return parser.parse_args()


def llama_main():
    given = flags("ignore_eos", prompt_file=Path, max_new_tokens=int, num_bos=int)
    load_kernels()
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner

    config = GenerationConfig(max_new_tokens=given.max_new_tokens, temperature=given.temperature, num_bos=given.num_bos)
    TextLLMRunner(given.model_path, given.tokenizer_path).generate(given.prompt_file.read_bytes().decode(), config)


def qnn_llama_runner():
    types = {"decoder_model_version": str, "eval_mode": int, "seq_len": int}
    given = flags("shared_buffer", tokenized_prompt=Path, output_path=Path, **types)
    from pteline.backends.qnn.sdk import load_sdk
    from pteline.runtime.session import open_session
    from pteline.runtime.stock import StockTokenizer

    for name in ("libQnnHtp.so", "libQnnSystem.so", "libQnnHtpV75Stub.so", "libQnnHtpV75Skel.so"):
        assert Path(name).is_file() and Path("libqnn_executorch_backend.so").is_file()
    load_kernels()
    load_sdk()
    prompt = [token for (token,) in struct.iter_unpack("<Q", given.tokenized_prompt.read_bytes())]
    stats = {"prompt_tokens": len(prompt), "generated_tokens": given.seq_len - 1 - len(prompt)}

    def stamp(*names):
        stats.update({f"{name}_ms": time.time_ns() // 1_000_000 for name in names})

    stamp("model_load_start")
    session = open_session(Path(given.model_path), use_prefill=given.eval_mode == 1)
    stamp("model_load_end", "inference_start")
    tokens = [int(session.feed(prompt).argmax())]
    stamp("prompt_eval_end", "first_token")
    while session.position < given.seq_len - 1:
        tokens.append(int(session.feed(tokens[-1:]).argmax()))
    stamp("inference_end")
    pieces = map(StockTokenizer(Path(given.tokenizer_path), adds_bos=False).piece, tokens)
    given.output_path.write_bytes(str(given.tokenized_prompt).encode() + b"".join(pieces))
    print("PyTorchObserver", json.dumps(stats))


if __name__ == "__main__":
    {"llama_main": llama_main, "qnn_llama_runner": qnn_llama_runner}[sys.argv.pop(1)]()
