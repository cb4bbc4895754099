"""How well a runner's greedy answers agree with the host's scores of them."""

from pteline.records import Record


class Agreement(Record):
    tokens: int  # that were judged
    same: int  # that are the host's own choice
    shortfall: float  # the most nats that one lacks of the host's choice
    limit: float
    last_position: int
    problem: str | None = None

    @classmethod
    def of_all(cls, each: list["Agreement"]) -> "Agreement":
        """Return the first that has a problem, or else their sum."""
        worst = max(each, key=lambda one: one.shortfall)
        totals = {"tokens": sum(one.tokens for one in each), "same": sum(one.same for one in each)}
        summed = worst.model_copy(update=totals | {"last_position": max(one.last_position for one in each)})
        return next((one for one in each if one.problem), summed)

    def __str__(self) -> str:
        ties = f", and the rest are near ties, within {self.shortfall:.2g} nats" if self.same < self.tokens else ""
        return self.problem or f"{self.same} of {self.tokens} greedy tokens are the host's{ties}"
