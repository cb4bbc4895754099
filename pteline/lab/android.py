"""A phone as a device."""

import re
import shlex
import tempfile
import time
import uuid
from collections.abc import Mapping
from math import ceil
from pathlib import Path

from pteline.checkpoint.tokenizer_files import SPECIAL_TOKENS_MAP, eos_config
from pteline.device.orders import File, Order, mismatch
from pteline.device.readings import Reading, Trial
from pteline.errors import LabError
from pteline.lab.adb import Adb
from pteline.lab.config import LabConfig
from pteline.lab.discovery import describe_phone
from pteline.lab.kits import kit_for
from pteline.lab.phone_files import PID_FILE, run_folder
from pteline.lab.rounds import ModelError, Warmth, run_rounds
from pteline.lab.stock_runners import ANSWER_FILE, TOKENIZER, Ending, command, prompt_content, read_ending

# A long log's first failure is its cause, and may lie far from its end.
_LOG = "grep -i -E 'fail|error' stderr | head -c 32000; tail -c 32000 stderr"


def run_on_phone(order: Order, files: Mapping[str, Path], lab: LabConfig, serial: str) -> dict[str, Trial]:
    """`files` are by digest."""
    assert lab.android is not None
    if reason := mismatch(order, describe_phone(lab.name, lab.android, serial)):  # it may have changed since its offer
        raise LabError(reason)
    models = {label: f"model-{number}.pte" for number, label in enumerate(order.models)}
    prompts = [f"prompt-{uuid.uuid4().hex}" for _ in order.prompts]
    named = {TOKENIZER: order.tokenizer} | {models[label]: file for label, file in order.models.items()}
    contents = {name: (file, files[file.digest]) for name, file in named.items()}
    with tempfile.TemporaryDirectory() as scratch:
        paths = kit_for(lab.android, order.runner)
        for name, prompt in zip(prompts, order.prompts, strict=True):
            paths[name] = Path(scratch) / name
            paths[name].write_bytes(prompt_content(order, prompt))
        if order.runner.eos_token:
            paths[SPECIAL_TOKENS_MAP] = Path(scratch) / SPECIAL_TOKENS_MAP
            paths[SPECIAL_TOKENS_MAP].write_text(eos_config(order.runner.eos_token))
        adb = Adb(lab.android, serial)
        with run_folder(adb, contents | {name: (File.of(path), path) for name, path in paths.items()}) as folder:
            return run_rounds(order, _Phone(order, adb, folder, models, prompts), lab.cool_timeout)


class _Phone:
    def __init__(self, order: Order, adb: Adb, folder: str, models: dict[str, str], prompts: list[str]) -> None:
        self._order, self._adb, self._folder, self._models, self._prompts = order, adb, folder, models, prompts
        self._endings: set[int] = set()

    def warmth(self) -> Warmth:
        """The battery's temperature, which every phone gives, and whether Android is throttling."""
        text = "\n".join(self._adb.lines("dumpsys battery; dumpsys thermalservice; true"))
        tenths = re.search(r"^\s*temperature: (-?\d+)", text, re.MULTILINE)
        celsius, is_throttled = int(tenths[1]) / 10 if tenths else None, re.search(r"Thermal Status: [1-9]", text)
        return Warmth(celsius, bool(is_throttled) or (celsius or 0) > self._adb.config.max_temperature_c)

    def run(self, label: str, prompt: int) -> Reading:
        words = command(self._order, label, self._models[label], self._order.prompts[prompt], self._prompts[prompt])
        seconds, started = ceil(self._adb.config.run_timeout), time.monotonic()
        ending = self._execute(words, seconds)
        if ending.status and time.monotonic() - started >= seconds:
            raise ModelError(
                f"the runner was stopped after {seconds} s. If it needs longer, raise the lab's run_timeout"
            )
        reading, stats = read_ending(self._order, prompt, self._prompts[prompt], ending)
        if stats.inference_end_ms in self._endings:
            raise LabError("the runner gave the figures of an earlier run")
        self._endings.add(stats.inference_end_ms)
        return reading

    def _execute(self, words: list[str], seconds: int) -> Ending:
        mark, launch = uuid.uuid4().hex, shlex.quote(f"echo $$ > {PID_FILE}; exec {shlex.join(words)}")
        script = (
            f"cd {self._folder} && rm -f {ANSWER_FILE} && : > {ANSWER_FILE} && "
            "export LD_LIBRARY_PATH=. ADSP_LIBRARY_PATH=. && "
            f"{{ timeout -s KILL {seconds} sh -c {launch} > stdout 2> stderr; printf {mark}%s{mark} $?; cat stdout; "
            f"printf {mark}; {_LOG}; printf {mark}; cat {ANSWER_FILE}; }}"
        )
        _, status, *outputs = self._adb.shell(script, seconds).split(mark.encode())
        return Ending(int(status), *outputs)
