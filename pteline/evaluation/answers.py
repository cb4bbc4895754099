"""The prompts that the report shows answers to, and the float model's greedy answers."""

from pteline.checkpoint.chat import TEMPLATE_DATE
from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.records import Record, Stored

ANSWERS_FILE = "answers.json"

_CHAT_PROMPTS = ("What is the capital of France?", "Explain in two sentences why the sky is blue.")
_TEXT_PROMPTS = ("The three primary colours are",)


class FloatAnswer(Record):
    prompt_tokens: list[int]
    tokens: list[int]  # without the stop token


class FloatAnswers(Stored):
    most_tokens: int
    answers: dict[str, FloatAnswer]  # by prompt


def report_prompts(tokenizer: Tokenizer) -> dict[str, list[int]]:
    prompts = _CHAT_PROMPTS if tokenizer.chat_template else _TEXT_PROMPTS
    encoded = {prompt: tokenizer.encode_prompt(prompt, raw=False, now=TEMPLATE_DATE) for prompt in prompts}
    return encoded | {STORY_PROMPT: tokenizer.encode_prompt(STORY_PROMPT, raw=True)}


def answer_tokens(parameters: int) -> int:
    """Each token of the float model's answers reads the whole checkpoint."""
    return 40 if parameters < 500_000_000 else 16 if parameters < 4_000_000_000 else 6
