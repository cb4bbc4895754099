"""Comparing a device's greedy answer with the host's.

Another processor rounds differently, so at a near tie it may choose another token, and nothing after that compares.
"""

from pteline.device.orders import Prompt
from pteline.device.readings import Form, Reading, token_bytes
from pteline.records import Record, Stored

SCRIPT_FILE = "script.json"
NEAR_TIE = 1.0  # in nats below the host's choice


class Piece(Record):
    token: int
    text: str  # in hexadecimal, as ExecuTorch's tokenizer decodes this token alone


class Script(Stored):
    prompts: list[Prompt]
    # For each prompt and step: the host's choice, and then those that nearly tie with it.
    expected: list[list[list[Piece]]]


class Agreement(Record):
    tokens: int  # that are the host's
    of: int
    problem: str | None


def compare(steps: list[list[Piece]], reading: Reading) -> Agreement:
    answer, form, starts = bytes.fromhex(reading.answer), reading.form, [0]
    for best, *_ in steps:
        if not answer.startswith(written := _written(best, form), starts[-1]):
            break
        starts.append(starts[-1] + len(written))
    same = len(starts) - 1
    if same == len(steps) or any(_explains(piece, answer[starts[same] :], form) for piece in steps[same][1:]):
        return Agreement(tokens=same, of=len(steps), problem=None)
    # The device's token may begin with several of the host's, as "there" does with "the" and "r".
    for step in range(same):
        rest, seen = answer[starts[step] :], starts[same] - starts[step]
        written_pieces = (_written(piece, form) for piece in steps[step][1:])
        if any(len(written) >= max(seen, 1) and rest.startswith(written) for written in written_pieces):
            return Agreement(tokens=step, of=len(steps), problem=None)
    rest, wanted = answer[starts[same] :], steps[same][0]
    if form == "tokens":
        sides = f"token {int.from_bytes(rest[:4], 'little')} where the host chose {wanted.token}"
    else:
        sides = f"{_shown(rest[:40])} where the host wrote {_shown(bytes.fromhex(wanted.text))}"
    return Agreement(tokens=same, of=len(steps), problem=f"at step {same + 1} it wrote {sides}, with no near tie")


def _written(piece: Piece, form: Form) -> bytes:
    if form == "tokens":
        return token_bytes([piece.token])
    text = bytes.fromhex(piece.text)
    is_unprintable = len(text) == 1 and not (text.isspace() or 32 <= text[0] < 127)
    return b"" if form == "printed" and is_unprintable else text


def _explains(piece: Piece, rest: bytes, form: Form) -> bool:
    if form != "tokens" and not piece.text:  # a special token, after which a runner stops
        return not rest.strip()
    return rest.startswith(_written(piece, form))


def _shown(text: bytes) -> str:
    return repr(text.decode(errors="replace"))
