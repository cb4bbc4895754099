"""validate: the prompts for a device."""

from itertools import cycle, islice
from pathlib import Path

from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.device.orders import SCRIPT_FILE, DevicePrompt, Script
from pteline.model.reader import Checkpoint
from pteline.quant.windows import WINDOWS_FILE, Windows
from pteline.runtime.stock_tokenizer import StockTokenizer

_WARM_UP_PROMPTS = (STORY_PROMPT, "1, 2, 3, 4,")
_CHARACTERS_PER_TOKEN = 32  # at most


def write_script(out: Path, checkpoint: Checkpoint, prompt_tokens: list[int], context: int, reference: Path) -> None:
    stock, ours = StockTokenizer(reference / TOKENIZER_FILE), checkpoint.tokenizer()
    text = " ".join(map(ours.decode, Windows.read(reference / WINDOWS_FILE).windows))

    def cut(words: str, most: int, is_timed: bool) -> DevicePrompt:
        return DevicePrompt(
            text=(start := stock.longest_start(words, most)), tokens=stock.encode(start), is_timed=is_timed
        )

    prompts = [cut(words, context // 4, False) for words in _WARM_UP_PROMPTS]
    prompts += [cut("".join(islice(cycle(text), _CHARACTERS_PER_TOKEN * n)), n, True) for n in prompt_tokens]
    Script(prompts=prompts).write(out / SCRIPT_FILE)
