"""How much memory each step takes. The terms are the tensors that a job holds at once; constants are fitted to runs."""

from collections.abc import Sequence

from pteline.errors import InputError
from pteline.model.spec import ModelSpec, blocks, layer_name, parameter_count
from pteline.pipeline.request import Request, Target
from pteline.pipeline.slots import machine_memory
from pteline.pipeline.step import Step
from pteline.quant.encodings import BYTES
from pteline.quant.methods import FISHER_TOKENS
from pteline.quant.windows import VALIDATION_TOKENS

# The command, Prefect's server, and the libraries that the steps' processes share.
RESIDENT_BYTES = 650_000_000

_JOB_BYTES = 150_000_000
_TRANSFORMERS_BYTES = 250_000_000
_LOGIT_ROWS = 2048  # a window's logits, several times over


def memory_of(request: Request, step: Step) -> int:
    """Beside `RESIDENT_BYTES`."""
    spec, target = request.checkpoint.spec, next((t for t in request.targets if t.name == step.target), None)
    # Transformers' states for the validation text, and the simulation's beside them.
    text = 8 * request.tokens_there("validation", request.validation_tokens) * spec.hidden_size
    if target is None:
        return _JOB_BYTES + (
            _calibrating(spec) if step.piece == "statistics" else _in_float(spec, VALIDATION_TOKENS) + text
        )
    if step.piece == "context":
        cache = 8 * spec.num_hidden_layers * target.options.context * spec.num_key_value_heads * spec.head_dim
        return (
            _JOB_BYTES + _in_float(spec, target.options.context) + cache * (target.options.context > VALIDATION_TOKENS)
        )
    if step.stage == "quantize":
        tokens = request.tokens_there("calibration", request.methods(target).tokens)
        return _JOB_BYTES + _quantizing(spec, tokens if target.encodings.weights else 0)
    if _lowers_a_shard(step):
        needs = (target.backend.lowering_bytes(spec, target.options, s.layers, s.weight_bytes) for s in target.shards)
        return _JOB_BYTES + max(needs)
    if step.piece.endswith("assembly"):
        return _JOB_BYTES + _table_bytes(spec)
    return _JOB_BYTES + (_validating(spec, target) + text if step.uses_all_cores else 0)


def peak_bytes(request: Request, steps: Sequence[Step], jobs: int) -> int:
    """Of all processes together."""
    alone = [memory_of(request, step) for step in steps if not _lowers_a_shard(step)]
    together = sorted((memory_of(request, step) for step in steps if _lowers_a_shard(step)), reverse=True)[:jobs]
    while together[1:] and RESIDENT_BYTES + sum(together) > (request.config.max_memory or float("inf")):
        together.pop()
    return RESIDENT_BYTES + max([sum(together), *alone])


def check_memory(request: Request, steps: Sequence[Step]) -> None:
    """Refuse a step that is past max_memory or, without that key, past all that this machine has."""
    largest, given = max(steps, key=lambda step: memory_of(request, step), default=None), request.config.max_memory
    limit = given or machine_memory()
    if largest and (needed := RESIDENT_BYTES + memory_of(request, largest)) > limit:
        fix = "Raise max_memory or --max-memory" if given else "Use a larger machine, or set max_memory to try anyway"
        fix += ", or use more shards" * _lowers_a_shard(largest)
        fix += ", or lower the effort or calibration.tokens" * (largest.stage == "quantize")
        fix += ", or lower max_seq_len or validation.tokens" * (largest.stage == "validate")
        raise InputError(
            f"max_memory: {largest.label} alone needs about {needed / 1e9:.1f} GB, and "
            f"{'the limit is' if given else 'this machine has'} {limit / 1e9:.1f} GB. {fix}."
        )


def cache_bytes(spec: ModelSpec, target: Target) -> int:
    values = 2 * spec.num_hidden_layers * target.options.cache_tokens * spec.num_key_value_heads * spec.head_dim
    return values * BYTES[target.encodings.cache]


def _lowers_a_shard(step: Step) -> bool:
    return "shard" in step.needs


def _in_float(spec: ModelSpec, tokens: int) -> int:
    activations = 4 * tokens * (3 * spec.intermediate_size + 4 * spec.hidden_size)
    return _TRANSFORMERS_BYTES + 2 * _table_bytes(spec) + _held_bytes(spec) + activations


def _calibrating(spec: ModelSpec) -> int:
    head = 2 * _table_bytes(spec) + 4 * _LOGIT_ROWS * spec.vocab_size
    layer = 2 * _held_bytes(spec) + 20 * spec.intermediate_size**2  # the Hessian, and its factor in float64
    return max(head, layer) + 12 * FISHER_TOKENS * spec.hidden_size


def _quantizing(spec: ModelSpec, tokens: int) -> int:
    layer = 2 * _held_bytes(spec) + 28 * spec.intermediate_size**2 * bool(tokens) + 4 * tokens * spec.intermediate_size
    return max(3 * _table_bytes(spec), layer) + 16 * tokens * spec.hidden_size


def _validating(spec: ModelSpec, target: Target) -> int:
    floats = 3 * _table_bytes(spec) + _held_bytes(spec) + 4 * _LOGIT_ROWS * spec.vocab_size
    return floats + target.backend.running_bytes(target.options, target.file_bytes, cache_bytes(spec, target))


def _table_bytes(spec: ModelSpec) -> int:
    return 4 * spec.vocab_size * spec.hidden_size


def _held_bytes(spec: ModelSpec) -> int:
    """One layer in float32. A traced model is held whole."""
    return 4 * (parameter_count(spec) if spec.traced else sum(part.size for part in blocks(spec)[layer_name(0)]))
