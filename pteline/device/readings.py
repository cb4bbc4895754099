"""What a lab sends back."""

from typing import Literal

from pteline.device.orders import Offer
from pteline.records import Record, Stored

# How a runner hands over its answer: token ids; its pieces' bytes; or those without single unprintable bytes.
Form = Literal["tokens", "bytes", "printed"]


class Reading(Record):
    """One start of a runner, with one prompt."""

    prompt: int
    load_ms: float
    ttft_ms: float
    decode_ms: float
    decoded: int  # the tokens after the first
    form: Form
    answer: str  # in hexadecimal
    temperature_c: float | None = None
    accepted: int | None = None  # of the decoded tokens, by lookahead


class Trial(Record):
    readings: list[Reading] = []
    failure: str | None = None  # the model's fault


class LabReport(Stored):
    outcome: Literal["ran", "lab_failed", "not_run"]
    message: str = ""
    device: Offer | None = None
    trials: dict[str, Trial] = {}  # by the model's label
    earlier_failures: list[str] = []


def token_bytes(tokens: list[int]) -> bytes:
    return b"".join(token.to_bytes(4, "little") for token in tokens)


def tokens_of(answer: bytes) -> list[int]:
    return [int.from_bytes(answer[start : start + 4], "little") for start in range(0, len(answer), 4)]
