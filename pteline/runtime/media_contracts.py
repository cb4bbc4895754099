"""What ExecuTorch's stock runners for pictures and sounds ask of a .pte."""

from pathlib import Path

from pteline.checkpoint.medium import Medium
from pteline.errors import InputError
from pteline.runtime.contracts import (
    DECODE_METHOD,
    LOGIT_TYPES,
    PREFILL_METHOD,
    static_runner_objections,
    text_runner_objections,
)
from pteline.runtime.program import Method, ProgramSummary, TensorType
from pteline.store.bundle import MULTIMODAL_RUNNER, STATIC_MULTIMODAL_RUNNER, STATIC_RUNNER, TEXT_RUNNER

TOKEN_EMBEDDING = "token_embedding"
TEXT_DECODER = "text_decoder"
ENCODER_METHODS: dict[Medium, str] = {"image": "vision_encoder", "audio": "audio_encoder"}
FEATURES_METHOD = "forward"  # from samples to what audio_encoder takes, as a runner calls it on a file of its own
STATIC_ENCODER = "forward"
STATIC_EMBEDDINGS = {name: f"tok_embedding_{name}" for name in (DECODE_METHOD, PREFILL_METHOD)}

_OLD_NAMES = {
    "image_encoder": ENCODER_METHODS["image"],
    "text_model": TEXT_DECODER,
    "decoder": TEXT_DECODER,
    "token_embeddings": TOKEN_EMBEDDING,
}
_FLOATS = ("float32", "float16", "bfloat16")


def runner_objections(program: ProgramSummary) -> dict[str, list[str]]:
    """For each stock runner that we know, why it would refuse the file. An empty list means that it fits."""
    return {
        TEXT_RUNNER: text_runner_objections(program),
        STATIC_RUNNER: static_runner_objections(program),
        MULTIMODAL_RUNNER: multimodal_objections(program),
        STATIC_MULTIMODAL_RUNNER: static_multimodal_objections(program),
    }


def check_multimodal(program: ProgramSummary, path: Path) -> None:
    """Raises if the file is meant for MultimodalRunner and would fail there."""
    if _is_multimodal(program) and (objections := multimodal_objections(program)):
        raise InputError(f"{MULTIMODAL_RUNNER} refuses {path}: {'; '.join(objections)}. Export it again.")


def _is_multimodal(program: ProgramSummary) -> bool:
    names = {TOKEN_EMBEDDING, TEXT_DECODER, *ENCODER_METHODS.values(), *_OLD_NAMES} - {"decoder"}
    return not names.isdisjoint(program.methods)


def multimodal_objections(program: ProgramSummary) -> list[str]:
    methods = program.methods
    if not _is_multimodal(program):
        return [f"it has no method '{TEXT_DECODER}'"]
    renamed = {old: new for old, new in _OLD_NAMES.items() if old in methods and new not in methods}
    objections = [f"'{old}' is an old name, and the method must be called '{new}'" for old, new in renamed.items()]
    methods = methods | {new: methods[old] for old, new in renamed.items()}
    objections += [f"it has no method '{name}'" for name in (TOKEN_EMBEDDING, TEXT_DECODER) if name not in methods]
    if not isinstance(program.metadata.get("get_max_seq_len"), int):
        objections.append("it has no get_max_seq_len")
    decoder = methods.get(TEXT_DECODER)
    if problems := _decoder_objections(decoder) if decoder else []:
        return objections + problems
    takes = {
        TOKEN_EMBEDDING: (("int64",), (2,), "int64 tokens [1, S]"),
        ENCODER_METHODS["image"]: (("uint8", "float32", "bfloat16"), (3, 4), "one uint8 or float picture [C, H, W]"),
        ENCODER_METHODS["audio"]: (("uint8", "float32", "bfloat16"), (3,), "features [batch, bins, frames]"),
    }
    for name, method in ((name, methods[name]) for name in takes if name in methods):
        dtypes, ranks, words = takes[name]
        if len(method.inputs) != 1 or method.inputs[0].dtype not in dtypes or len(method.inputs[0].shape) not in ranks:
            objections.append(f"{name} takes {_listed(method.inputs)}, and must take {words}")
        objections += _embedding_objections(name, method, decoder.inputs[0]) if decoder else []
    return objections


def static_multimodal_objections(program: ProgramSummary) -> list[str]:
    """The runner takes three files, and this one has to serve as each of them."""
    if objections := static_runner_objections(program, takes_embeddings=True):
        return objections
    methods, embeddings = program.methods, program.methods[DECODE_METHOD].inputs[0]
    for name, lookup in ((name, lookup) for name, lookup in STATIC_EMBEDDINGS.items() if name in methods):
        if not (method := methods.get(lookup)):
            objections.append(f"it has no method '{lookup}'")
            continue
        shape, tensors = methods[name].inputs[0].shape, [*method.inputs, *method.outputs]
        if [(t.dtype.replace("int32", "int64"), t.shape) for t in tensors] != [
            ("int64", shape[:2]),
            ("float32", shape),
        ]:
            objections.append(f"{lookup} must take tokens {shape[:2]} and return float32 {shape}")
        elif method.outputs[0].planned:
            objections.append(f"{lookup} plans memory for its output, which the runner must own")
    if not (encoder := methods.get(STATIC_ENCODER)):
        return [*objections, f"it has no method '{STATIC_ENCODER}' for the encoder"]
    if [(tensor.dtype, len(tensor.shape)) for tensor in encoder.inputs] != [("float32", 4)]:
        objections.append(f"the encoder takes {_listed(encoder.inputs)}, and must take float32 [1, C, H, W]")
    if not all(tensor.planned for tensor in encoder.outputs):
        objections.append("the encoder plans no memory for its output, and the runner gives it none")
    return objections + _embedding_objections(STATIC_ENCODER, encoder, embeddings)


def _decoder_objections(decoder: Method) -> list[str]:
    kinds = [("float" if t.dtype in _FLOATS else t.dtype, len(t.shape)) for t in decoder.inputs]
    wanted, objections = [("float", 3), ("int64", 1)], []
    if kinds == wanted[::-1]:
        objections.append(
            f"the arguments of {TEXT_DECODER} are swapped: it takes positions and then embeddings, and the runner "
            "passes embeddings first"
        )
    elif kinds != wanted:
        objections.append(
            f"{TEXT_DECODER} takes {_listed(decoder.inputs)}, and must take embeddings [1, S, E] and int64 positions"
        )
    if [(t.dtype in LOGIT_TYPES, len(t.shape) in (2, 3)) for t in decoder.outputs] != [(True, True)]:
        objections.append(f"{TEXT_DECODER} must return logits and nothing else")
    return objections


def _embedding_objections(name: str, method: Method, taken: TensorType) -> list[str]:
    if [(t.dtype, t.shape[:1], t.shape[2:]) for t in method.outputs[:1]] == [(taken.dtype, [1], taken.shape[2:])]:
        return []
    return [f"{name} returns {_listed(method.outputs)}, but the decoder takes {taken.dtype} [1, S, {taken.shape[2]}]"]


def _listed(tensors: list[TensorType]) -> str:
    return " and ".join(map(str, tensors)) or "nothing"
