"""How much memory each job takes. The terms are the tensors that it holds at once; constants are fitted to runs."""

from pteline.evaluation.greedy import BATCH_BYTES
from pteline.model.graphs import HELD_BYTES, layer_size, parameter_count, reference_size
from pteline.model.spec import ModelSpec
from pteline.quant.effort import FISHER_TOKENS
from pteline.quant.encodings import BYTES
from pteline.quant.windows import VALIDATION_TOKENS
from pteline.request.resolving import Request, Target

_TRANSFORMERS_BYTES = 250_000_000
_LOGIT_ROWS = 2048  # a window's logits, several times over


def of_table(spec: ModelSpec) -> int:
    return 4 * spec.vocab_size * spec.hidden_size


def of_cache(spec: ModelSpec, target: Target) -> int:
    values = 2 * spec.num_hidden_layers * target.options.cache_tokens * spec.num_key_value_heads * spec.head_dim
    return values * BYTES[target.encodings.cache]


def of_reference(request: Request) -> int:
    return _in_float(request.checkpoint.spec, VALIDATION_TOKENS) + _text(request) + _held(request.checkpoint.spec)


def of_float_replies(request: Request) -> int:
    return _in_float(request.checkpoint.spec, 0) + BATCH_BYTES + _held(request.checkpoint.spec)


def of_context(request: Request, target: Target) -> int:
    spec, context = request.checkpoint.spec, target.options.context
    cache = 8 * spec.num_hidden_layers * context * spec.num_key_value_heads * spec.head_dim
    return _in_float(spec, context) + cache * (context > VALIDATION_TOKENS)


def of_calibrating(spec: ModelSpec) -> int:
    head = 2 * of_table(spec) + 4 * _LOGIT_ROWS * spec.vocab_size
    layer = 8 * layer_size(spec) + 20 * spec.intermediate_size**2  # the Hessian, and its factor in float64
    return max(head, layer) + 12 * FISHER_TOKENS * spec.hidden_size


def of_quantizing(request: Request, target: Target) -> int:
    spec, inner = request.checkpoint.spec, request.checkpoint.spec.intermediate_size
    tokens = request.tokens_there("calibration", request.methods(target).tokens) * bool(target.encodings.weights)
    layer = 8 * layer_size(spec) + 28 * inner**2 * bool(tokens) + 4 * tokens * inner
    return max(3 * of_table(spec), layer) + 16 * tokens * spec.hidden_size


def of_validating(request: Request, target: Target) -> int:
    spec = request.checkpoint.spec
    floats = 3 * of_table(spec) + 4 * reference_size(spec) + 4 * _LOGIT_ROWS * spec.vocab_size + _text(request)
    return floats + target.backend.running_bytes(target.options, target.file_bytes, of_cache(spec, target))


def _in_float(spec: ModelSpec, tokens: int) -> int:
    activations = 4 * tokens * (3 * spec.intermediate_size + 4 * spec.hidden_size)
    return _TRANSFORMERS_BYTES + 2 * of_table(spec) + 4 * reference_size(spec) + activations


def _held(spec: ModelSpec) -> int:
    return min(HELD_BYTES, 4 * parameter_count(spec))


def _text(request: Request) -> int:
    """Return the size of transformers' states for the validation text, and of the simulation's beside them."""
    return 8 * request.tokens_there("validation", request.validation_tokens) * request.checkpoint.spec.hidden_size
