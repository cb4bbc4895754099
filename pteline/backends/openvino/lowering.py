"""Lowering the whole model: a compiled blob for the delegate, and for GenAI the model as files."""

from pathlib import Path

from pteline.backends.openvino.backend import BLOB_FILE
from pteline.backends.openvino.genai import EXACT, GENAI_MODEL
from pteline.backends.openvino.library import computes_in_float32
from pteline.backends.openvino.models import model_for_delegate, model_for_genai
from pteline.backends.openvino.operators import Translator, ov
from pteline.quant.simulation import QuantizedModel


def lower_model(out: Path, shard: Path, max_seq_len: int, for_genai: bool) -> None:
    translator = Translator(QuantizedModel(shard), max_seq_len)
    if for_genai:
        ov.save_model(model_for_genai(translator), out / GENAI_MODEL, compress_to_fp16=False)
    model, core = model_for_delegate(translator), ov.Core()
    for name, value in EXACT.items():  # the delegate sets none; all but the precision are read from here
        model.set_rt_info(value, ["runtime_options", name])
    # The delegate imports in bfloat16 where it can. With AMX, subgraphs fused for float32 then corrupt memory.
    compiled = core.compile_model(model, "CPU", EXACT | ({} if computes_in_float32() else {"SNIPPETS_MODE": "DISABLE"}))
    (out / BLOB_FILE).write_bytes(compiled.export_model().getvalue())
