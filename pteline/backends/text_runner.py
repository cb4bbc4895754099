"""How to call ExecuTorch's stock runner for text, so that it answers as `pteline generate` does."""

import shlex

from pteline.backends.options import TargetOptions
from pteline.checkpoint.frontend import STORY_PROMPT, Frontend, Probe
from pteline.store.bundle import DEFAULT_NEW_TOKENS, TEXT_RUNNER, Runner


def example_of(options: TargetOptions, frontend: Frontend) -> tuple[Probe, int, str]:
    """Return a prompt that fits the context, the length of its answer, and a note on where both come from."""
    example = next((e for e in frontend.examples if len(e.ids) <= options.longest_prompt), frontend.examples[-1])
    raw = " --raw" * (example is not frontend.examples[0])
    why = " The chat template alone is too long for this context." * bool(raw)
    note = f"It answers as `pteline generate{raw} --prompt '{STORY_PROMPT}'` did on the day of the release.{why}"
    return example, min(DEFAULT_NEW_TOKENS, options.usable_context - len(example.ids)), note


def text_runner(options: TargetOptions, frontend: Frontend) -> Runner:
    example, new_tokens, note = example_of(options, frontend)
    command = (
        f"llama_main --model_path=model.pte --tokenizer_path=tokenizer.json --max_new_tokens={new_tokens} "
        f"--temperature=0{' --num_bos=1' * (example.starts_a_text and frontend.adds_bos)} "
        f"--prompt={shlex.quote(example.text)}"
    )
    limit = (
        f"The runner applies no chat template. A prompt and --max_new_tokens together may have {options.context} "
        "tokens; --seq_len does not keep to that."
    )
    return Runner(
        name=TEXT_RUNNER,
        release="1.5",
        command=command,
        flags={"num_bos": str(int(frontend.adds_bos))},
        prompt_tokens=example.ids,
        notes=[note, limit],
    )
