"""How to call Qualcomm's stock runners, so that they answer as `pteline generate` does.

They ignore the file's `get_eos_ids`. They stop at the EOS of the tokenizer's config, and at one more token that
`--decoder_model_version` chooses. That flag also chooses a built-in chat template, which is not the model's own.
"""

from pteline.backends.qnn.options import WINDOW_MASK_RUNNERS, QnnOptions
from pteline.backends.text_runner import example_of
from pteline.checkpoint.frontend import Frontend
from pteline.model.spec import ModelSpec
from pteline.store.bundle import PROMPT_FILE, STATIC_MULTIMODAL_RUNNER, STATIC_RUNNER, Runner

_VERSION_STOPS = {
    "llama3": "<|eot_id|>",
    "gemma": "<end_of_turn>",
    "phi_4_mini": "<|end|>",
    "smollm2_135m": "<|im_end|>",
    "codegen": "<|endoftext|>",
    "glm": "<|user|>",
}
_CHATML_VERSIONS = {"qwen2": "qwen3", "qwen3": "qwen3", "smollm3": "smollm3"}
_EVAL_MODES = {"kv": "0", "hybrid": "1", "lookahead": "2"}
_SHARED_BUFFER = "--shared_buffer is for Android. Leave it out on the emulator, where it crashes."


def static_runner(options: QnnOptions, spec: ModelSpec, frontend: Frontend) -> Runner:
    version, own_stop = _version_of(spec, frontend)
    eos, warnings = _eos_of(frontend, version, own_stop)
    if spec.medium:
        name, files = STATIC_MULTIMODAL_RUNNER, ["encoder", "tok_embedding", "decoder"]
        prompt, length = "--image_path pictures.txt --prompt '<image>Can you describe this image?'", options.context
        tokens, notes = list[int](), [_SHARED_BUFFER]
    else:
        example, new_tokens, note = example_of(options, frontend)
        name, files, tokens = STATIC_RUNNER, ["model"], example.ids
        prompt, length = f"--tokenized_prompt {PROMPT_FILE}", len(tokens) + new_tokens
        own_prompts = (
            f"{PROMPT_FILE} has the prompt's ids as little-endian uint64. Write your own so, since --prompt applies "
            "the runner's template and not the model's. --seq_len counts prompt and answer, which goes to outputs.txt."
        )
        notes = [note, own_prompts, _SHARED_BUFFER]
        if options.lookahead:
            notes.append(
                "Keep --eval_mode 2 and its three numbers, which the runner does not check. It may write "
                f"{options.lookahead.ngram - 1} tokens past --seq_len, and stops after {options.usable_context} in all."
            )
    mode = {"eval_mode": _EVAL_MODES[options.model_mode]} | {key: str(n) for key, n in options.lookahead or ()}
    paths, modes = " ".join(f"--{role}_path model.pte" for role in files), (f"--{k} {v}" for k, v in mode.items())
    return Runner(
        name=name,
        release="1.5",
        command=f"./{name} --decoder_model_version {version} {paths} --tokenizer_path . --seq_len {length} "
        f"{' '.join(modes)} --temperature 0 --shared_buffer {prompt}",
        flags={"decoder_model_version": version, **mode},
        soc=options.soc,
        architecture=options.chip.architecture,
        prompt_tokens=tokens,
        eos_token=eos,
        notes=notes,
        warnings=warnings,
    )


def _version_of(spec: ModelSpec, frontend: Frontend) -> tuple[str, str | None]:
    """Return the version and its stop token. Unless the graph needs a certain one, the model must stop there too."""
    if spec.medium:
        return "smolvlm", "<end_of_utterance>"
    if spec.model_type in WINDOW_MASK_RUNNERS:
        version = WINDOW_MASK_RUNNERS[spec.model_type]
        return version, "<turn|>" if version == "gemma4" else _VERSION_STOPS["gemma"]
    versions = {stop: version for version, stop in _VERSION_STOPS.items()}
    if stop := next((stop for stop, is_added in frontend.stops.items() if is_added and stop in versions), None):
        return _CHATML_VERSIONS.get(spec.model_type, versions[stop]) if stop == "<|im_end|>" else versions[stop], stop
    return "granite" if "<|start_of_role|>" in (frontend.chat_template or "") else "llama2", None


def _eos_of(frontend: Frontend, version: str, own_stop: str | None) -> tuple[str | None, list[str]]:
    """Return the EOS that gives the runner the most of the model's stop tokens, and warnings of what is still amiss."""
    added = [stop for stop, is_added in frontend.stops.items() if is_added]  # it takes no other as its EOS
    eos = next((stop for stop in added if stop != own_stop), next(iter(added), None))
    warnings = []
    if missed := [stop for stop in frontend.stops if stop not in (eos, own_stop)]:
        warnings.append(
            f"Qualcomm's stock runner does not stop at {', '.join(missed)}, as the model does: it knows one special "
            "token as its EOS, and at most one of its own. An app must end the answer there itself."
        )
    if own_stop and own_stop not in frontend.stops:
        warnings.append(
            f"This family needs --decoder_model_version {version} in Qualcomm's stock runner, which then stops at the "
            f"first token of {own_stop}. The model does not."
        )
    return eos or frontend.tokens.special_tokens.get("eos_token"), warnings
