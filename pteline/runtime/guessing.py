"""Guessing the next tokens by Jacobi iteration, for lookahead decoding."""

import random
from collections import defaultdict, deque

from pteline.ir.lookahead import Lookahead


class Guesser:
    def __init__(self, shape: Lookahead, prompt: list[int]) -> None:
        drawn = random.Random(0)
        self._shape, self._levels = shape, [drawn.choices(prompt, k=shape.window) for _ in range(shape.ngram - 1)]
        self._pool = defaultdict[int, deque[list[int]]](lambda: deque(maxlen=shape.gcap))  # by an n-gram's first token

    def tree(self, token: int) -> list[int]:
        """Return the rows of a call, up to the last n-gram that there is to verify."""
        guesses = [guess for tokens in (*self._levels, *self._pool[token]) for guess in tokens]
        return [token, *guesses[1:]]

    def learn(self, best: list[int]) -> None:
        """`best` is the likeliest token after each row. Each column of the levels gives one n-gram."""
        firsts, stop = self._levels.pop(0), self._shape.first_verified
        self._levels.append(best[stop - self._shape.window : stop])
        for first, *rest in zip(firsts, *self._levels, strict=True):
            if rest not in self._pool[first]:
                self._pool[first].append(rest)
