"""`pteline lab check`: a bundle on each of a lab's devices, with no server."""

from pathlib import Path

from pteline.checkpoint.frontend import STORY_PROMPT
from pteline.checkpoint.tokenizer import Tokenizer, TokenSettings
from pteline.checkpoint.tokenizer_files import TOKENIZER_FILE
from pteline.cli.terminal import Terminal
from pteline.device.options import HOST, DeviceChoice
from pteline.device.orders import DevicePrompt, File, Offer, Order, mismatch
from pteline.device.qualcomm import SDK
from pteline.device.readings import Reading, Trial, tokens_of
from pteline.errors import GateError, InputError, LabError, PtelineError
from pteline.lab.config import LabConfig
from pteline.lab.running import run_files
from pteline.process.isolated import run_isolated
from pteline.store.bundle import MODEL_FILE
from pteline.store.releases import find_bundle

_NEW_TOKENS = 32


def check_devices(terminal: Terminal, lab: LabConfig, offers: list[Offer], path: Path) -> int:
    bundle = find_bundle(path)
    if bundle.manifest.tokens.get("placeholder"):
        raise InputError(f"Labs run only the stock runners for text. Try {path} with `pteline generate`.")
    manifest, paths = bundle.manifest, [bundle.folder / name for name in (TOKENIZER_FILE, MODEL_FILE)]
    tokenizer = Tokenizer.of_bundle(bundle.folder, TokenSettings(**manifest.tokens))
    files = [File.of(file) for file in paths]
    eos = manifest.runner.eos_token or tokenizer.settings.special_tokens.get("eos_token")
    order = Order(
        title=manifest.name,
        choice=DeviceChoice(),
        runner=manifest.runner.model_copy(update={"eos_token": eos}),
        tools={SDK: manifest.versions[SDK]} if SDK in manifest.versions else {},
        tokenizer=files[0],
        models={"model": files[1]},
        prompts=[
            DevicePrompt(text=STORY_PROMPT, tokens=tokenizer.encode_prompt(STORY_PROMPT, raw=True), is_timed=True)
        ],
        new_tokens=min(_NEW_TOKENS, manifest.options["max_seq_len"] // 4),
        repeats=1,
    )
    arguments = {"order": order, "files": {file.digest: at for file, at in zip(files, paths, strict=True)}, "lab": lab}
    results = [_check(order, offer, tokenizer, arguments) for offer in offers]
    terminal.document({"devices": results})
    for offer, result in zip(offers, results, strict=True):
        terminal.say(f"{offer}: {result['outcome'].replace('_', ' ')}", "bold")
        terminal.say(f"  {result['message']}" + (f"\n  {STORY_PROMPT}{result['text']}" if result["text"] else ""))
    outcomes = {result["outcome"] for result in results}
    if outcomes <= {"not_run"}:
        terminal.note("error: None of this lab's devices can run this bundle.", "red")
    elif "lab_failed" not in outcomes:
        return GateError.exit_code if "model_failed" in outcomes else 0
    return LabError.exit_code


def _check(order: Order, offer: Offer, tokenizer: Tokenizer, arguments: dict[str, object]) -> dict[str, str]:
    def result(outcome: str, message: str, text: str = "") -> dict[str, str]:
        return {"serial": offer.serial, "outcome": outcome, "message": message, "text": text}

    if reason := mismatch(order, offer):
        return result("not_run", reason)
    try:
        trials = run_isolated("the run", run_files, arguments | {"serial": offer.serial})
    except PtelineError as error:
        return result("lab_failed", str(error))
    if (trial := Trial.model_validate(trials["model"])).failure:
        return result("model_failed", trial.failure)
    answer = bytes.fromhex((reading := trial.readings[0]).answer)
    text = tokenizer.decode(tokens_of(answer)) if offer.serial == HOST else answer.decode(errors="replace")
    return result("ran", _times(reading), text.rstrip())


def _times(reading: Reading) -> str:
    decoding = f"{reading.decoded} more in {reading.decode_ms:.0f} ms"
    return f"one cold run: load {reading.load_ms:.0f} ms, first token {reading.ttft_ms:.0f} ms, {decoding}"
