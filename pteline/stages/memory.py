"""How much memory each job takes. The terms are the tensors that it holds at once; constants are fitted to runs."""

from pteline.evaluation.greedy import BATCH_BYTES
from pteline.model.graphs import HELD_BYTES, graph_of, layer_size, parameter_count, reference_size
from pteline.model.spec import ModelSpec
from pteline.quant.effort import FISHER_TOKENS, hessian_width
from pteline.quant.encodings import BYTES
from pteline.quant.windows import VALIDATION_TOKENS
from pteline.request.resolving import Request, Target

_TRANSFORMERS_BYTES = 250_000_000
_LOGIT_ROWS = 2048  # a window's logits, several times over


def of_table(spec: ModelSpec) -> int:
    return 4 * spec.vocab_size * spec.hidden_size


def of_assembling(spec: ModelSpec, target: Target) -> int:
    """ExecuTorch's writer holds copies of any table that a layer looks up."""
    tables = [node.part for layer in graph_of(spec).layers for node in layer.nodes if node.op == "embedding"]
    return of_table(spec) + 4 * sum(target.encodings.stored_bytes(part) for part in tables if part)


def of_cache(spec: ModelSpec, target: Target) -> int:
    layers = {node.name: node.attention for node in graph_of(spec).cache_owners.values()}.values()
    values = sum(target.options.cache_tokens(x, spec) * x.kv_heads * (x.key_size + x.value_size) for x in layers)
    return values * BYTES[target.encodings.cache]


def of_reference(request: Request) -> int:
    return _in_float(request.checkpoint.spec, VALIDATION_TOKENS) + _text(request) + _held(request.checkpoint.spec)


def of_float_replies(request: Request) -> int:
    return _in_float(request.checkpoint.spec, 0) + BATCH_BYTES + _held(request.checkpoint.spec)


def of_context(request: Request, target: Target) -> int:
    spec, context = request.checkpoint.spec, target.options.context
    cache = 8 * spec.num_hidden_layers * context * spec.num_key_value_heads * spec.head_dim
    return _in_float(spec, context) + cache * (context > VALIDATION_TOKENS)


def of_calibrating(request: Request) -> int:
    spec, tokens = request.checkpoint.spec, max(FISHER_TOKENS, *(target.fisher_tokens for target in request.targets))
    head = 2 * of_table(spec) + 4 * _LOGIT_ROWS * spec.vocab_size
    return max(head, 10 * layer_size(spec)) + 12 * tokens * spec.hidden_size


def of_quantizing(request: Request, target: Target) -> int:
    spec, encodings = request.checkpoint.spec, target.encodings
    tokens = request.tokens_there("calibration", request.methods(target).tokens) * bool(encodings.weights)
    linears = [part for part in graph_of(spec).parts.values() if part.name in encodings.weights]
    widest = max((hessian_width(p.name, p.shape, encodings, tokens) for p in linears if tokens), default=0)
    layer = 8 * layer_size(spec) + 28 * widest**2 + 4 * tokens * spec.intermediate_size
    return max(3 * of_table(spec), layer) + 20 * tokens * spec.hidden_size


def of_validating(request: Request, target: Target) -> int:
    spec = request.checkpoint.spec
    running = target.backend.running_bytes(target.options, target.file_bytes, of_cache(spec, target))
    # Two simulations' tables are freed before a stock runner on the host loads a second copy of the file.
    freed = 0 if target.backend.simulation else min(target.file_bytes, 2 * of_table(spec))
    floats = 3 * of_table(spec) + 4 * reference_size(spec) + 4 * _LOGIT_ROWS * spec.vocab_size + _text(request)
    return floats + running - freed


def _in_float(spec: ModelSpec, tokens: int) -> int:
    activations = 4 * tokens * (3 * spec.intermediate_size + 4 * spec.hidden_size)
    return _TRANSFORMERS_BYTES + 2 * of_table(spec) + 4 * reference_size(spec) + activations


def _held(spec: ModelSpec) -> int:
    return min(HELD_BYTES, 4 * parameter_count(spec))


def _text(request: Request) -> int:
    """Return the size of transformers' states for the validation text, and of the simulation's beside them."""
    return 8 * request.tokens_there("validation", request.validation_tokens) * request.checkpoint.spec.hidden_size
