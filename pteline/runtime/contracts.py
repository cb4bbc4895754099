"""What ExecuTorch's stock runners for text ask of a .pte."""

from collections.abc import Callable, Sequence
from typing import Literal

from pteline.errors import InputError
from pteline.ir.lookahead import LOOKAHEAD_KEYS, Lookahead
from pteline.records import Record
from pteline.runtime.program import Method, ProgramSummary

Positions = Literal["cache_position", "start_pos"]

DECODE_METHOD = "kv_forward"
PREFILL_METHOD = "prefill_forward"
CACHES_METADATA = "get_n_self_layers"  # where fewer layers than all have a cache
HISTORY_METADATA = "get_reads_cache_by_position"
LOOKAHEAD_METADATA = {key: f"get_lookahead_{key}" for key in LOOKAHEAD_KEYS}  # the stock runner takes flags instead

PAGED_METHOD = "paged_forward"
COPY_METHOD = "copy_block"

LOGIT_TYPES = ("float32", "float16", "bfloat16", "uint16")
_STATIC_TYPES = ("uint16", "uint8", "float32")


class PoolShape(Record):
    blocks: int
    block_size: int
    sequences: int  # the most in one call

    def as_metadata(self) -> dict[str, object]:
        return {"get_n_blocks": self.blocks, "get_block_size": self.block_size, "get_max_sequences": self.sequences}


def check_room(needed: int, context: int) -> None:
    if needed > context:
        raise InputError(
            f"The conversation needs {needed} tokens, but the context holds {context}. "
            "Shorten it, or export with a larger max_seq_len."
        )


def lookahead_in(metadata: Callable[[str], object]) -> Lookahead | None:
    shape = {key: metadata(name) for key, name in LOOKAHEAD_METADATA.items()}
    return Lookahead(**shape) if all(shape.values()) else None


def position_form(declared: Sequence[int]) -> Positions:
    """From the shape of a decoder's second input: whether it takes every position of a call, or only the first."""
    return "cache_position" if declared and declared[0] > 1 else "start_pos"


def positions_for(declared: Sequence[int], start: int, count: int) -> list[int]:
    return list(range(start, start + count)) if position_form(declared) == "cache_position" else [start]


def text_runner_objections(program: ProgramSummary) -> list[str]:
    forward = program.methods.get("forward")
    if forward is None and PAGED_METHOD in program.methods:
        return ["it has a paged cache, which `pteline generate` drives"]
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
    if len(outputs) != 1 or outputs[0].dtype not in LOGIT_TYPES or len(outputs[0].shape) not in (2, 3):
        objections.append("forward must return logits and nothing else")
    return objections


def static_runner_objections(program: ProgramSummary, takes_embeddings: bool = False) -> list[str]:
    decode, layers = program.methods.get(DECODE_METHOD), program.metadata.get("get_n_layers")
    layers = layers and program.metadata.get(CACHES_METADATA, layers)
    if decode is None:
        return [f"it has no method '{DECODE_METHOD}'"]
    if not isinstance(layers, int):
        return ["it has no get_n_layers"]
    if len(decode.inputs) < 2 or len(decode.outputs) < 2 or [len(t.shape) for t in decode.outputs[:2]] != [3, 4]:
        return [f"{DECODE_METHOD} must take tokens and a mask, and return logits and the new keys and values"]
    if len(decode.inputs[0].shape) != 2 + takes_embeddings:
        return [f"{DECODE_METHOD} must take {'embeddings [1, A, E]' if takes_embeddings else 'tokens [1, A]'} first"]
    if decode.inputs[0].shape[1] > 1 and PREFILL_METHOD not in program.methods:
        return [f"{DECODE_METHOD} takes several tokens, which only lookahead does, and that needs '{PREFILL_METHOD}'"]
    methods = {name: method for name, method in program.methods.items() if name in (DECODE_METHOD, PREFILL_METHOD)}
    return [
        f"{name} {objection}"
        for name, method in methods.items()
        for objection in _static_method_objections(method, decode, layers)
    ]


def _static_method_objections(method: Method, decode: Method, layers: int) -> list[str]:
    """The runner takes every size and type from the decode method."""
    (tokens, mask, *_), (logits, keys, *_) = decode.inputs, decode.outputs
    length, context = (*method.inputs[0].shape, 0, 0)[1], mask.shape[-1]
    heads, sizes = (
        keys.shape[1],
        [(*tensor.shape, 0, 0, 0)[2] for tensor in (decode.outputs[1:] + [keys] * layers)[:layers]],
    )

    def caches(slots: int) -> list[tuple[str, list[int]]]:
        shapes = [*([size, slots] for size in sizes), *([slots, size] for size in sizes)]
        return [(keys.dtype, [1, heads, *shape]) for shape in shapes]

    masks = 2 if [tensor.shape for tensor in decode.inputs[2:3]] == [mask.shape] else 1  # Gemma has a window mask
    inputs = [(tokens.dtype, [1, length, *tokens.shape[2:]]), *[(mask.dtype, [1, 1, length, context])] * masks]
    inputs += [("int32", [1, length]), *caches(context - length)] if length < context else []
    outputs = [(logits.dtype, [1, length, logits.shape[2]]), *caches(length)]
    objections = []
    for role, actual, expected in (("input", method.inputs, inputs), ("output", method.outputs, outputs)):
        if len(actual) != len(expected):
            objections.append(f"has {len(actual)} {role}s where {len(expected)} are expected")
            continue
        pairs = enumerate(zip(actual, expected, strict=True))
        wrong = [f"has {t} as {role} {n}, not {e[0]} {e[1]}" for n, (t, e) in pairs if (t.dtype, t.shape) != e]
        objections += wrong[:1]
    first_types = ("float32",) if tokens.shape[2:] else ("int32", "int64")
    if tokens.dtype not in first_types or any(t.dtype not in _STATIC_TYPES for t in (mask, logits, keys)):
        objections.append("has a type that the runner does not read")
    if any(tensor.planned for tensor in (*method.inputs, *method.outputs)):
        objections.append("plans memory for its inputs or outputs, which the runner must own")
    return objections
