"""From what people type and attach to tokens. Each token of a medium is a negative number: ~0, ~1 and so on."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count, islice

from pteline.checkpoint.chat import Conversation, Tools, mark_of
from pteline.checkpoint.edge_rules import CONTENT
from pteline.checkpoint.medium import NOUNS, Medium
from pteline.checkpoint.tokenizer import Tokenizer
from pteline.errors import InputError
from pteline.media.attachments import Attachment
from pteline.model.encoders.preprocessing import Preprocessing


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    attachments: Sequence[Attachment] = ()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def marked(texts: list[str], files: int, medium: Medium) -> list[str]:
    """The turns of one conversation, with a mark for each file. Without any, the files come before the first."""
    mark = mark_of(medium)
    if not (marks := sum(text.count(mark) for text in texts)):
        return [mark * files + texts[0], *texts[1:]]
    if marks != files:
        raise InputError(
            f"The prompt has {counted(marks, f'{mark} mark')} for {counted(files, NOUNS[medium])}. "
            "Write one mark for each, or none."
        )
    return texts


class Prompter:
    def __init__(
        self, tokenizer: Tokenizer, preprocessing: Preprocessing | None, raw: bool, now: datetime, tools: Tools = None
    ) -> None:
        self._tokenizer, self._preprocessing, self._now, self._tools = tokenizer, preprocessing, now, tools
        self._placeholder = tokenizer.settings.placeholder
        self._is_chat = not raw and tokenizer.chat_template is not None

    def turns(self, earlier: Conversation, texts: list[str], attachments: Sequence[Attachment]) -> list[Prompt]:
        """A conversation's prompts. Each but the first is what follows the model's answer to the one before.

        The first has the `earlier` turns and the first of the user's `texts`, if there is one.
        """
        medium, said = self._placeholder and self._placeholder.medium, [*earlier, *(_said("user", t) for t in texts)]
        users = [n for n, turn in enumerate(said) if turn["role"] == "user" and isinstance(turn["content"], str)]
        if medium and users:
            contents = marked([said[number]["content"] for number in users], len(attachments), medium)
            for number, content in zip(users, contents, strict=True):
                said[number] = said[number] | {"content": content}
        waiting, prompts, first = iter(attachments), list[Prompt](), len(earlier) + 1
        for turns in (said[:first], *([turn] for turn in said[first:])):
            own = list(islice(waiting, sum(str(t["content"]).count(mark_of(medium)) for t in turns) if medium else 0))
            prompts.append(self._following(turns[0]["content"], own) if prompts else self.opening(turns, own))
        return prompts

    def opening(self, messages: Conversation, attachments: Sequence[Attachment], ask_reply: bool = True) -> Prompt:
        text = self._with_surroundings(self._text(messages, ask_reply), attachments)
        return Prompt(self._numbered(self._tokenizer.encode_opening(text, not self._is_chat)), attachments)

    def _following(self, text: str, attachments: Sequence[Attachment]) -> Prompt:
        earlier = [_said("user", "a"), _said("assistant", CONTENT)]
        rest = self._text([*earlier, _said("user", text)], True).partition(CONTENT)[2]
        rest = self._with_surroundings(rest, attachments)
        # Encoded after a word, since some tokenizers put a space before the start of a text.
        word, whole = self._tokenizer.encode("a"), self._tokenizer.encode(f"a{rest}")
        tokens = whole[len(word) :] if whole[: len(word)] == word else self._tokenizer.encode(rest)
        return Prompt(self._numbered(tokens), attachments)

    def _text(self, messages: Conversation, ask_reply: bool) -> str:
        text, placeholder = (
            self._tokenizer.prompt_text(messages, not self._is_chat, self._now, self._tools, ask_reply),
            self._placeholder,
        )
        return (
            text.replace(mark_of(placeholder.medium), placeholder.text) if placeholder and not self._is_chat else text
        )

    def _with_surroundings(self, text: str, attachments: Sequence[Attachment]) -> str:
        if not (placeholder := self._placeholder):
            return text
        first, *others = text.split(placeholder.text)
        if len(others) != len(attachments):
            raise InputError(
                f"With the chat template, the prompt has {placeholder.text} {counted(len(others), 'time')} for "
                f"{counted(len(attachments), NOUNS[placeholder.medium])}. Write {mark_of(placeholder.medium)} "
                "for each, in the user's turns."
            )
        return first + "".join(placeholder.text.join(a.texts) + t for a, t in zip(attachments, others, strict=True))

    def _numbered(self, tokens: list[int]) -> list[int]:
        if not (self._placeholder and self._preprocessing):
            return tokens
        rows, each, wanted = count(-1, -1), self._preprocessing.tokens, self._placeholder.id
        return [number for token in tokens for number in (islice(rows, each) if token == wanted else [token])]


def check_fits(prompts: Sequence[Prompt], context: int, medium: Medium | None, used: int = 0) -> None:
    """Of one conversation, which has `used` tokens already."""
    total = used + sum(len(prompt.tokens) for prompt in prompts)
    if not all(prompt.tokens for prompt in prompts):
        raise InputError("The prompt is empty. Give some text.")
    if total < context:
        return
    shares, fix = [f"{used} from the turns before"] * bool(used), "Shorten the prompt"
    if medium and (files := sum(len(prompt.attachments) for prompt in prompts)):
        rows = sum(token < 0 for prompt in prompts for token in prompt.tokens)
        shares += [f"{rows} for {counted(files, NOUNS[medium])}", f"{total - used - rows} of text"]
        fix = "Use fewer pictures or tiles" if medium == "image" else "Use fewer or shorter sounds"
    detail = f" ({', '.join(shares)})" if shares else ""
    raise InputError(
        f"The prompt has {total} tokens{detail}, and the context of {context} must hold the answer too. "
        f"{fix}, or export with a larger max_seq_len."
    )


def _said(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
