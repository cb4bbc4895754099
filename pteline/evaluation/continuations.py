"""Judging a runner's greedy answer by scoring that very answer on the host, token by token.

Another processor, or another split of the prompt, rounds differently and may take the other side of a near tie. The
host then follows the runner's choice, so a tie costs nothing and every later token is still judged.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache

from torch import Tensor

from pteline.device.agreement import Agreement
from pteline.device.readings import Form, token_bytes
from pteline.evaluation.logits import LogitsOf
from pteline.evaluation.metrics import Window
from pteline.model.reader import Checkpoint
from pteline.runtime.stock_tokenizer import StockTokenizer

_MEAN_SHARE = 0.1  # of a near tie, that an answer's tokens may lack on average, beside one whole tie
_PASSES_PER_TOKEN = 4

Host = Callable[[list[Window]], LogitsOf]


@dataclass(frozen=True)
class Continuation:
    prompt: tuple[int, ...]
    written: bytes
    form: Form
    count: int  # the tokens that it should have, unless it stops


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[bytes]  # what a runner writes for each token
    stops: Collection[int]  # after which it may end

    @classmethod
    def of(cls, checkpoint: Checkpoint, stock: StockTokenizer) -> "Vocabulary":
        return cls(
            list(map(stock.piece, range(checkpoint.tokenizer().size))), checkpoint.tokens.stop_ids or [stock.eos_id]
        )


def judge_continuations(answers: list[Continuation], host: Host, vocabulary: Vocabulary, tie: float) -> list[Agreement]:
    spelling = cache(lambda form: _Spelling(vocabulary, form))
    searches = {answer: _Search(answer, spelling(answer.form), host, tie) for answer in answers}
    # A simulation reads the whole model for each pass, so the first guesses go together.
    windows = [search.guess((), 0) for search in searches.values()]
    logits_of, found = host(windows), {}
    for index, (answer, search) in enumerate(searches.items()):
        search.learn(windows[index], logits_of(index))
        found[answer] = search.run()
    return [found[answer] for answer in answers]


class _Spelling:
    def __init__(self, vocabulary: Vocabulary, form: Form) -> None:
        self.vocabulary, self._tokens = vocabulary, defaultdict[bytes, list[int]](list)
        for token, piece in enumerate(vocabulary.pieces):
            is_dropped = form == "printed" and len(piece) == 1 and not (piece.isspace() or 32 <= piece[0] < 127)
            self._tokens[token_bytes([token]) if form == "tokens" else b"" if is_dropped else piece].append(token)
        self._longest = max(map(len, self._tokens))

    def starts(self, text: bytes) -> list[tuple[int, int]]:
        """Return the tokens that this text could begin with, and their lengths, the longest first."""
        lengths = range(min(len(text), self._longest), -1, -1)
        return [(token, length) for length in lengths for token in self._tokens.get(text[:length], ())]


class _Search:
    """Most runners give only text. This finds tokens that spell it, each of which the host nearly chose."""

    def __init__(self, answer: Continuation, spelling: _Spelling, host: Host, tie: float) -> None:
        self._answer, self._spelling, self._host, self._tie = answer, spelling, host, tie
        self._shortfalls: dict[tuple[int, ...], Tensor] = {}  # of every token, after these

    def guess(self, tokens: tuple[int, ...], offset: int) -> Window:
        """Return a window that scores these tokens and a likely spelling of the rest."""
        prompt, text, guessed = self._answer.prompt, self._answer.written, list(tokens)
        while len(guessed) < self._answer.count - 1 and (starts := self._spelling.starts(text[offset:])):
            guessed.append(starts[0][0])
            offset += starts[0][1]
        return Window([*prompt, *guessed, 0], len(prompt) + len(tokens) - 1)

    def learn(self, window: Window, logits: Tensor) -> None:
        for position, row in zip(window.scored, logits[:, : len(self._spelling.vocabulary.pieces)], strict=True):
            self._shortfalls[tuple(window.tokens[len(self._answer.prompt) : position + 1])] = row.max() - row

    def run(self) -> Agreement:
        answer, passes = self._answer, _PASSES_PER_TOKEN * self._answer.count
        budget = self._tie * (1 + _MEAN_SHARE * answer.count)
        paths: list[tuple[tuple[int, ...], int, tuple[float, ...]]] = [((), 0, ())]
        dead_ends: list[tuple[int, Agreement]] = []
        while paths:
            tokens, offset, lacks = paths.pop()
            rest = answer.written[offset:]
            may_end = len(tokens) == answer.count or (tokens and tokens[-1] in self._spelling.vocabulary.stops)
            if may_end and not (rest.strip() if answer.form == "printed" else rest):
                return self._agreement(lacks, max(lacks, default=0), self._tie)
            if len(tokens) == answer.count:
                problem = f"it wrote {self._shown(rest)} after its last token"
                dead_ends.append((offset, self._agreement(lacks, float("inf"), self._tie, problem)))
                continue
            if tokens not in self._shortfalls:
                if (passes := passes - 1) < 0 and dead_ends:
                    break
                self.learn(window := self.guess(tokens, offset), self._host([window])(0))
            row, allowed = self._shortfalls[tokens], min(self._tie, budget - sum(lacks))
            options = sorted((float(row[token]), token, length) for token, length in self._spelling.starts(rest))
            near = [option for option in options if option[0] <= allowed]
            paths += [((*tokens, token), offset + length, (*lacks, lack)) for lack, token, length in near[::-1]]
            if not near:
                lack = options[0][0] if options else float("inf")
                problem = (
                    f"at token {len(tokens) + 1} it wrote {self._shown(rest)}, which lacks {lack:.3g} nats of the "
                    f"host's choice, {self._shown_token(int(row.argmin()))}, and may lack {allowed:.3g}"
                )
                dead_ends.append((offset, self._agreement(lacks, lack, allowed, problem)))
        return max(dead_ends, key=lambda end: end[0])[1]

    def _agreement(self, lacks: tuple[float, ...], value: float, limit: float, problem: str | None = None) -> Agreement:
        judged, prompt = len(lacks) + bool(problem), len(self._answer.prompt)
        return Agreement(
            tokens=judged,
            same=lacks.count(0),
            shortfall=value,
            limit=limit,
            last_position=prompt + judged - 2,
            problem=problem and f"after a prompt of {prompt} tokens, {problem}",
        )

    def _shown(self, written: bytes) -> str:
        if self._answer.form == "tokens" and written:
            return f"token {int.from_bytes(written[:4], 'little')}"
        return repr(written[:40].decode(errors="replace")) if written else "nothing"

    def _shown_token(self, token: int) -> str:
        piece = self._spelling.vocabulary.pieces[token]
        return f"token {token}" if self._answer.form == "tokens" or not piece else self._shown(piece)
