"""The tree of tokens in one call of lookahead decoding (Fu et al., 2024), as Qualcomm's stock runner has it."""

from pydantic import Field, PositiveInt

from pteline.records import Record


class Lookahead(Record):
    """First come `ngram - 1` levels of `window` guesses, of which the very first is the real token. Then come `gcap`
    n-grams to verify, each without its first token, since that is the real one.
    """

    ngram: int = Field(default=5, ge=2)
    window: PositiveInt = 8
    gcap: PositiveInt = 8

    def __str__(self) -> str:
        return f"ngram {self.ngram}, window {self.window} and gcap {self.gcap}"

    @property
    def length(self) -> int:
        """Not rounded up: the stock runner would build the mask of any spare row from memory that it never wrote."""
        return (self.window + self.gcap) * (self.ngram - 1)

    @property
    def first_verified(self) -> int:
        return self.window * (self.ngram - 1)

    @property
    def parents(self) -> list[int]:
        """Return the row that each row follows. The first follows only the past, which is -1."""
        guessing = [*range(-1, self.window - 1), *range(self.first_verified - self.window)]
        rows = range(self.first_verified, self.length)
        return guessing + [row - 1 if (row - rows.start) % (self.ngram - 1) else 0 for row in rows]


LOOKAHEAD_KEYS = tuple(Lookahead.model_fields)
