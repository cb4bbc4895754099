"""The prompts that the report shows answers to, and the float model's greedy answers."""

import contextlib

from pteline.checkpoint.chat import TEMPLATE_DATE, Conversation, Tools
from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.data.rows import Chat
from pteline.data.samples import TextSource
from pteline.data.sampling import spread
from pteline.data.turns import assistant_turns
from pteline.errors import InputError
from pteline.records import Record, Stored

ANSWERS_FILE = "answers.json"
SAMPLES = 3
_CHAT_PROMPTS = ("What is the capital of France?", "Explain in two sentences why the sky is blue.")
_TEXT_PROMPTS = ("The three primary colours are",)
_LABEL_CHARACTERS, _OPENING_CHARACTERS = 400, 100


class Question(Record):
    label: str  # its last turn, for people
    messages: Conversation | None  # None for plain text
    tools: Tools = None
    text: str  # as the chat template writes it
    tokens: list[int]
    num_bos: int  # how many of them a runner has to put before the text


class FloatAnswer(Record):
    question: Question
    tokens: list[int]  # without the stop token


class FloatAnswers(Stored):
    most_tokens: int
    answers: dict[str, FloatAnswer]  # by the question's text
    is_built_in: bool

    def fitting(self, longest_prompt: int) -> list[FloatAnswer]:
        """Return those to show. Beside the user's own, the story says little."""
        found = [each for each in self.answers.values() if len(each.question.tokens) <= longest_prompt]
        own = [each for each in found if each.question.label != STORY_PROMPT]
        return found if self.is_built_in else own or found


def question_of(asked: Chat | str, tokenizer: Tokenizer) -> Question:
    """Return the prompt that `pteline generate` would make of a conversation, or with --raw of a text."""
    is_raw = isinstance(asked, str)
    chat = Chat(messages=[{"role": "user", "content": asked}]) if isinstance(asked, str) else asked
    text = tokenizer.prompt_text(chat.messages, is_raw, TEMPLATE_DATE, chat.tools)
    tokens, label = tokenizer.encode_opening(text, is_raw), str(chat.messages[-1]["content"])
    return Question(
        label=label[:_LABEL_CHARACTERS] + "…" * (len(label) > _LABEL_CHARACTERS),
        messages=None if is_raw else chat.messages,
        tools=chat.tools,
        text=text,
        tokens=tokens,
        num_bos=len(tokens) - len(tokenizer.encode(text)),
    )


def before_last_answer(chat: Chat) -> Chat:
    return chat.model_copy(update={"messages": chat.messages[: max(assistant_turns(chat), default=None)]})


def sample_questions(source: TextSource, tokenizer: Tokenizer) -> list[Question]:
    """Return a few from the user's data, or else built-in ones; and last the opening of a story."""
    asked: list[Chat | str]
    if not source.is_built_in:
        chats = [chat for chat in map(before_last_answer, source.conversations) if chat.messages]
        asked = [*spread(chats, SAMPLES)] or [_opening(str(text)) for text in spread(source.texts, SAMPLES)]
    elif tokenizer.chat_template:
        asked = [Chat(messages=[{"role": "user", "content": prompt}]) for prompt in _CHAT_PROMPTS]
    else:
        asked = list(_TEXT_PROMPTS)
    questions = []
    for each in (*asked, STORY_PROMPT):
        with contextlib.suppress(InputError):  # the template takes the conversation only with its answer
            questions.append(question_of(each, tokenizer))
    return [question for question in questions if question.tokens]


def _opening(text: str) -> str:
    start = text.strip()[:_OPENING_CHARACTERS]
    return start.rpartition(" ")[0] or start


def answer_tokens(parameters: int) -> int:
    """Each token of the float model's answers reads the whole checkpoint."""
    return 40 if parameters < 500_000_000 else 16 if parameters < 4_000_000_000 else 6
