"""ExecuTorch's own `export_llm`, at 8da4w."""

import json
import sys
from pathlib import Path

from meta_checkpoint import write_meta_checkpoint

CONTEXT, _CHUNK = 2048, 512


def export_command(checkpoint: Path, folder: Path) -> list[str]:
    """Prepare the peer's inputs in `folder`, and return the command that writes `folder/peer.pte`."""
    config = write_meta_checkpoint(checkpoint, folder)
    tokens = {"get_bos_id": config["bos_token_id"], "get_eos_ids": [config["eos_token_id"]]}
    settings = {
        "base": {
            "model_class": "smollm2",
            "checkpoint": str(folder / "weights.pth"),
            "params": str(folder / "params.json"),
            "metadata": json.dumps(tokens),
        },
        "model": {"use_kv_cache": True, "use_sdpa_with_kv_cache": True, "dtype_override": "fp32"},
        "quantization": {"qmode": "8da4w", "group_size": 32, "embedding_quantize": "8,0"},
        "export": {"max_seq_length": _CHUNK, "max_context_length": CONTEXT, "output_name": str(folder / "peer.pte")},
        "backend": {"xnnpack": {"enabled": True, "extended_ops": True}},
    }
    (folder / "export.yaml").write_text(json.dumps(settings))
    module = "executorch.extension.llm.export.export_llm"
    return [sys.executable, "-m", module, "--config", str(folder / "export.yaml")]


def declare_shorter_chunks(file: Path) -> None:
    """Its graph takes a token less than it declares, so the runner fails on a whole chunk. No option mends that."""
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    whole = deserialize_pte_binary(file.read_bytes())
    (method,) = (method for method in whole.program.execution_plan if method.name == "get_max_seq_len")
    method.values[method.outputs[0]].val.int_val = _CHUNK - 1
    file.write_bytes(bytes(serialize_pte_binary(whole, extract_delegate_segments=True)))
