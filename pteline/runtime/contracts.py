"""What ExecuTorch's stock runners ask of a .pte."""

from pteline.runtime.program import ProgramSummary

_LOGIT_TYPES = ("float32", "float16", "bfloat16", "uint16")


def runner_objections(program: ProgramSummary) -> dict[str, list[str]]:
    """For each stock runner that we know, why it would refuse the file. An empty list means that it fits."""
    return {"TextLLMRunner": _text_runner_objections(program)}


def _text_runner_objections(program: ProgramSummary) -> list[str]:
    forward = program.methods.get("forward")
    if forward is None:
        return ["it has no method 'forward'"]
    inputs, outputs = forward.inputs, forward.outputs
    chunk = program.metadata.get("get_max_seq_len")
    objections = []
    if not isinstance(chunk, int):
        objections.append("it has no get_max_seq_len")
    if len(inputs) not in (1, 2) or any(tensor.dtype != "int64" for tensor in inputs) or len(inputs[0].shape) != 2:
        objections.append("forward must take int64 tokens [1, S] and an int64 position")
    elif isinstance(chunk, int) and program.metadata.get("enable_dynamic_shape") and inputs[0].shape[1] < chunk:
        objections.append(f"a full prefill chunk has {chunk} tokens, but forward takes {inputs[0].shape[1]} at most")
    if len(outputs) != 1 or outputs[0].dtype not in _LOGIT_TYPES or len(outputs[0].shape) not in (2, 3):
        objections.append("forward must return logits and nothing else")
    return objections
