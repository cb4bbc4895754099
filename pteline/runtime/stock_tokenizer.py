"""ExecuTorch's own tokenizer, as its runners call it."""

from bisect import bisect_right
from pathlib import Path


class StockTokenizer:
    def __init__(self, path: Path) -> None:
        """`path` is a `tokenizer.json`, or its folder. Raises RuntimeError if ExecuTorch cannot load it."""
        from pytorch_tokenizers import CppHFTokenizer

        self._theirs = CppHFTokenizer()
        self._theirs.load(str(path))

    @property
    def eos_id(self) -> int:
        """From the config in a folder. For a bare file it is a guess, mostly 0."""
        return self._theirs.eos_tok()

    def encode(self, text: str, starts_a_text: bool = True) -> list[int]:
        """A text that starts gets whatever the file puts first, as under a runner's `num_bos=1`."""
        return self._theirs.encode(text, int(starts_a_text), 0)

    def longest_start(self, text: str, most: int, starts_a_text: bool = True) -> str:
        """Return the longest start of the text that has at most this many tokens. A runner ends a text at a NUL."""
        text = text.replace("\0", "")
        length = bisect_right(range(1, len(text) + 1), most, key=lambda n: len(self.encode(text[:n], starts_a_text)))
        return text[: max(length, 1)]

    def piece(self, token: int) -> bytes:
        """What a runner writes for this token."""
        try:
            return self._theirs.decode(token).encode()
        except UnicodeDecodeError as error:  # part of a character
            return bytes(error.object)
        except RuntimeError:  # a gap among the ids
            return b""
