"""`pteline export`."""

import argparse
import io
import os
import shutil
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from pteline.api.answering import Prompting
from pteline.cli.generate import answer, opened
from pteline.cli.llama_flags import TARGET, config_of, remarks_on
from pteline.cli.plan import show_plan
from pteline.cli.run import checked_request, run_flow
from pteline.cli.terminal import Terminal
from pteline.config import Config, config_from
from pteline.documents import read_text
from pteline.errors import InputError
from pteline.files import file_digest, partial_name, write_atomically
from pteline.runtime.generation import Sampling
from pteline.store.bundle import MANIFEST_FILE, MODEL_FILE
from pteline.store.releases import find_bundle


def export_model(terminal: Terminal, workspace: Path, flags: argparse.Namespace) -> int:
    remarks = remarks_on(flags)
    for remark in remarks:
        terminal.note(f"note: {remark}", "yellow")
    if flags.pre_gen_pte:
        if not flags.prompt:
            raise InputError("--pre_gen_pte only answers prompts. Add --prompt TEXT.")
        bundle = _bundle_in(flags.pre_gen_pte.expanduser(), flags.model_mode)
        terminal.note("note: with --pre_gen_pte, the flags that shape a file have no effect.", "yellow")
        terminal.document(_answers(terminal, workspace, bundle, flags, remarks))
        return 0
    config = config_from(config_of(flags), Path.cwd(), "The config from these flags", flags.set)
    request = checked_request(terminal, config, None, workspace)
    if flags.save_config:
        _save(config, flags.save_config.expanduser().absolute())
    if flags.plan:
        return show_plan(terminal, request)
    summary, code = run_flow(terminal, request, None)
    document: dict[str, Any] = summary.model_dump(mode="json") | {"notes": remarks}
    if bundle_folder := summary.targets[TARGET].bundle:
        pte = flags.artifact.expanduser().absolute() / _pte_name(flags.model_mode)
        _copy(bundle_folder / MODEL_FILE, pte)
        terminal.say(f"  under llama.py's name: {pte}")
        document["pte"] = str(pte)
        if flags.prompt and not flags.compile_only:
            document |= _answers(terminal, workspace, bundle_folder, flags, remarks)
    terminal.document(document)
    return code


def _pte_name(model_mode: str) -> str:
    return f"{model_mode}_llama_qnn.pte"


def _copy(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    partial = destination.with_name(partial_name())
    try:
        shutil.copyfile(source, partial).replace(destination)
    finally:
        partial.unlink(missing_ok=True)


def _bundle_in(folder: Path, model_mode: str) -> Path:
    """The release that the folder's .pte is a copy of, or else the bundle that the folder is."""
    if not (pte := folder / _pte_name(model_mode)).exists():
        if others := sorted(folder.glob(_pte_name("*"))):
            raise InputError(f"{folder} has {others[0].name}, and no {pte.name}. Give the --model_mode that built it.")
        return find_bundle(folder).folder
    digest = file_digest(pte)
    for manifest in sorted(folder.glob(f"*/{TARGET}/*/{MANIFEST_FILE}")):
        if digest in read_text(manifest):
            return manifest.parent
    raise InputError(f"{pte} has no bundle beside it, so it is not from `pteline export`. Export the model again.")


def _answers(
    terminal: Terminal, workspace: Path, bundle: Path, flags: argparse.Namespace, remarks: list[str]
) -> dict[str, Any]:
    updater = flags.kv_updater and flags.kv_updater.lower()
    if updater not in (None, "smart_mask", "shift_pointer"):
        raise InputError(f"--kv_updater: choose smart_mask or shift_pointer, not '{flags.kv_updater}'.")
    sampling = Sampling(max_new_tokens=flags.max_new_tokens, temperature=flags.temperature, seed=flags.seed)
    answered = answer(
        terminal, opened(terminal, workspace, bundle, None, None, updater), Prompting(prompts=flags.prompt), sampling
    )
    return answered.model_dump(mode="json") | {"notes": [*remarks, *answered.notes]}


def _save(config: Config, path: Path) -> None:
    def relative(value: Any) -> Any:
        """Paths inside the config's folder start there, so that the folder can move."""
        if isinstance(value, dict):
            return {key: relative(inner) for key, inner in value.items() if inner != {}}
        if isinstance(value, list):
            return list(map(relative, value))
        is_inside = isinstance(value, str) and Path(value).is_relative_to(path.parent)
        return f"./{os.path.relpath(value, path.parent)}" if is_inside else value

    content = {"format_version": config.format_version} | relative(config.model_dump(mode="json", exclude_unset=True))
    YAML().dump(content, text := io.StringIO())
    if path.exists() and read_text(path) != text.getvalue():
        raise InputError(f"--save-config: {path} exists and says something else. Remove it, or give another name.")
    write_atomically(path, text.getvalue())
