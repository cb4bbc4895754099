"""The commands and their options. A command's work is imported only when it is called, to keep start-up short."""

import json
import os
import signal
import sys
from enum import StrEnum
from gc import set_threshold
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pteline import __version__
from pteline.cli import releases_app
from pteline.cli.interrupts import INTERRUPTED
from pteline.cli.options import Json, Shared, WorkspacePath, command
from pteline.cli.terminal import Terminal
from pteline.deferred import deferred_imports
from pteline.errors import InputError, PtelineError, as_named_error
from pteline.store.bundle import DEFAULT_NEW_TOKENS
from pteline.store.workspace import default_root

with deferred_imports():
    from pteline.api.answering import Prompting
    from pteline.api.arguments import as_settings, configured
    from pteline.cli.chat import converse
    from pteline.cli.doctor import examine
    from pteline.cli.evaluate import Exam, evaluate_bundle
    from pteline.cli.export import export_model
    from pteline.cli.gc import free_space
    from pteline.cli.generate import answer, earlier_turns, opened
    from pteline.cli.init import Wishes, init_project
    from pteline.cli.inspect import inspect_path
    from pteline.cli.lab import lab_command
    from pteline.cli.llama_flags import parser
    from pteline.cli.plan import declare_to_dvc, show_plan
    from pteline.cli.run import checked_request, run_flow, run_stage
    from pteline.cli.serve import serve_configs
    from pteline.cli.tune import tune_target
    from pteline.flows.connection import Address
    from pteline.runtime.generation import Sampling

if TYPE_CHECKING:
    from pteline.config import Config

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(releases_app.app, name="releases")

Stage = StrEnum("Stage", "calibrate quantize shard lower validate publish")
ModelMode = StrEnum("ModelMode", "hybrid kv lookahead")
Match = StrEnum("Match", "exact contains regex")
KvUpdater = StrEnum("KvUpdater", "smart_mask shift_pointer")
ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="The pipeline's YAML file.")]
BundlePath = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A bundle's folder, or a target's folder in a release store.")
]
Targets = Annotated[list[str] | None, typer.Option("--target", help="Only this target. May be repeated.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key. May be repeated.")
]
Jobs = Annotated[int | None, typer.Option(min=1, help="Most steps at once. Default: one for each core.")]
MaxMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="The most that all processes may hold together, such as 8GB.")
]
Channel = Annotated[
    str | None, typer.Option(help="The only channel to move. Default: latest, or under `dvc exp run` trial.")
]
Note = Annotated[str | None, typer.Option(help="Kept with the release, and in the channel's history.")]
System = Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt.")]
Tools = Annotated[Path | None, typer.Option(metavar="FILE", help="A JSON list of the tools that the model may call.")]
Messages = Annotated[Path | None, typer.Option(metavar="FILE", help="The conversation so far, in JSON.")]
Source = Annotated[str | None, typer.Option("--model", help="The checkpoint, if BUNDLE is a bare .pte.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
Seed = Annotated[int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]


def _config(
    path: Path, overrides: list[str] | None, max_memory: str | None, channel: str | None = None, note: str | None = None
) -> "Config":
    """Read before the rest is imported, so that a mistake in it is answered at once."""
    overrides = [*(overrides or []), *([f"max_memory={json.dumps(max_memory)}"] if max_memory else [])]
    return configured(path, as_settings(overrides, channel, note))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"pteline {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    context: typer.Context,
    as_json: Json = False,
    workspace: WorkspacePath = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Turn a language-model checkpoint into a verified on-device release."""
    context.obj.given(as_json, workspace)


@command(app)
def init(
    shared: Shared,
    source: Annotated[str, typer.Argument(help="A checkpoint or an adapter: a hub id, a folder or an s3:// address.")],
    name: Annotated[str | None, typer.Option(help="The release's name. Default: from the source.")] = None,
    adapter: Annotated[str | None, typer.Option(help="A PEFT adapter of SOURCE. It need not be trained yet.")] = None,
    data: Annotated[list[str] | None, typer.Option(help="Data to calibrate on. May be repeated.")] = None,
    examples: Annotated[
        list[str] | None, typer.Option(help="Held-out conversations to validate and gate on. May be repeated.")
    ] = None,
    prefect: Annotated[bool, typer.Option("--prefect", help="Write prefect.yaml too, for a work pool.")] = False,
    dvc: Annotated[bool, typer.Option(help="Write dvc.yaml, and set up git and DVC if need be.")] = True,
) -> int:
    """Write pteline.yaml and dvc.yaml in the current folder."""
    return init_project(
        shared.terminal, shared.workspace, Wishes(source, name, adapter, data or [], examples or [], dvc, prefect)
    )


@command(app)
def plan(
    shared: Shared,
    config: ConfigPath,
    target: Targets = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    out: Annotated[Path | None, typer.Option(help="Write each stage's keys under this folder, for DVC.")] = None,
) -> int:
    """Check a config, and show shards, sizes, memory and what would run."""
    loaded = _config(config, overrides, max_memory)
    if out:
        declare_to_dvc(shared.terminal, loaded)
    return show_plan(shared.terminal, checked_request(shared.terminal, loaded, target, shared.workspace), jobs, out)


@command(app)
def run(
    shared: Shared,
    config: ConfigPath,
    target: Targets = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
    max_memory: MaxMemory = None,
    channel: Channel = None,
    note: Note = None,
) -> int:
    """Calibrate, quantize, shard, lower, validate and publish."""
    loaded = _config(config, overrides, max_memory, channel, note)
    request = checked_request(shared.terminal, loaded, target, shared.workspace)
    summary, code = run_flow(shared.terminal, request, jobs)
    shared.terminal.document(summary)
    return code


# llama.py's flags take several values each, which only argparse reads.
@app.command(add_help_option=False, context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def export(context: typer.Context) -> int:
    """Export for Qualcomm from the flags of ExecuTorch's llama.py."""
    context.obj.given("--json" in context.args, None)
    flags = parser().parse_args(context.args)
    if flags.help:
        print(parser().format_help())
        return 0
    shared = context.obj.given(flags.json, flags.workspace)
    return export_model(shared.terminal, shared.workspace, flags)


@command(app)
def stage(
    shared: Shared,
    name: Annotated[
        Stage, typer.Argument(metavar="NAME", help="calibrate, quantize, shard, lower, validate or publish.")
    ],
    config: ConfigPath,
    target: Targets = None,
    overrides: Overrides = None,
    out: Annotated[Path | None, typer.Option(help="Also copy the results to OUT/NAME, for DVC.")] = None,
    max_memory: MaxMemory = None,
    channel: Channel = None,
    note: Note = None,
) -> int:
    """Run one stage, and any before it that are missing, without Prefect."""
    loaded = _config(config, overrides, max_memory, channel, note)
    request = checked_request(shared.terminal, loaded.model_copy(update={"dask": None}), target, shared.workspace)
    return run_stage(shared.terminal, request, name.value, out)


@command(app)
def serve(
    shared: Shared,
    configs: Annotated[list[Path], typer.Argument(metavar="CONFIG...", help="The pipelines' YAML files.")],
    host: Annotated[str, typer.Option(help="Any other address needs a password.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 4200,
) -> int:
    """Start Prefect's UI, or join $PREFECT_API_URL, and run exports from it and on their schedules."""
    return serve_configs(shared.terminal, shared.workspace, configs, Address(host, port))


@command(app)
def lab(
    shared: Shared, words: Annotated[list[str], typer.Argument(metavar="CONFIG | list | check CONFIG BUNDLE")]
) -> int:
    """Offer this machine's devices to $PREFECT_API_URL; list all labs; or try a bundle on each device."""
    return lab_command(shared.terminal, shared.workspace, words)


@command(app)
def tune(
    shared: Shared,
    config: ConfigPath,
    target: Annotated[str | None, typer.Option(help="Needed where there are several.")] = None,
    prompt_tokens: Annotated[list[str] | None, typer.Option(help="Your prompts' lengths, such as 64,512.")] = None,
    prefill_ar_len: Annotated[
        list[str] | None, typer.Option(help="Default: the powers of two from 16 to half the context.")
    ] = None,
    num_sharding: Annotated[list[str] | None, typer.Option(help="Shard counts to try too, such as 2,4.")] = None,
    ngram: Annotated[list[str] | None, typer.Option(help="For model_mode: lookahead, such as 3,5.")] = None,
    window: Annotated[list[str] | None, typer.Option(help="The same.")] = None,
    gcap: Annotated[list[str] | None, typer.Option(help="The same.")] = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
) -> int:
    """Time each prefill length, or setting of lookahead, on the target's device, and name the fastest."""
    lists = {
        "benchmark.prompt_tokens": prompt_tokens,
        "tune.prefill_ar_len": prefill_ar_len,
        "tune.num_sharding": num_sharding,
        "tune.ngram": ngram,
        "tune.window": window,
        "tune.gcap": gcap,
    }
    return tune_target(shared.terminal, shared.workspace, config, target, overrides or [], lists, jobs)


@command(app)
def generate(
    shared: Shared,
    bundle: BundlePath,
    prompt: Annotated[list[str] | None, typer.Option(help="May be repeated; each is its own conversation.")] = None,
    system: System = None,
    tools: Tools = None,
    messages: Messages = None,
    image: Annotated[list[Path] | None, typer.Option(help="A picture, for a prompt's next <image>.")] = None,
    audio: Annotated[list[Path] | None, typer.Option(help="A sound, for a prompt's next <audio>.")] = None,
    turns: Annotated[bool, typer.Option("--turns", help="The prompts are the turns of one conversation.")] = False,
    split_images: Annotated[bool, typer.Option("--split-images", help="Show a picture as tiles too.")] = False,
    model: Source = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = DEFAULT_NEW_TOKENS,
    temperature: Temperature = 0.0,
    seed: Seed = None,
    raw: Annotated[bool, typer.Option("--raw", help="Do not apply the chat template.")] = False,
    model_mode: Annotated[
        ModelMode | None, typer.Option(help="hybrid leaves out lookahead, and kv the prefill graph too.")
    ] = None,
    kv_updater: Annotated[KvUpdater | None, typer.Option(help="Default: the target's.")] = None,
) -> int:
    """Run a bundle on this machine."""
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    media = {"files": {"image": image or [], "audio": audio or []}, "split_images": split_images}
    earlier = earlier_turns(shared.terminal, system, tools, messages)
    prompting = Prompting(prompts=prompt or [], earlier=earlier, raw=raw, turns=turns, **media)
    loaded = opened(shared.terminal, shared.workspace, bundle, model, model_mode, kv_updater)
    shared.terminal.document(answer(shared.terminal, loaded, prompting, sampling))
    return 0


@command(app)
def chat(
    shared: Shared,
    bundle: BundlePath,
    system: System = None,
    tools: Tools = None,
    messages: Messages = None,
    model: Source = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Of each answer.")] = 512,
    temperature: Temperature = 0.0,
    seed: Seed = None,
) -> int:
    """Talk to a bundle. Each line is a turn."""
    earlier = earlier_turns(shared.terminal, system, tools, messages)
    sampling = Sampling(max_new_tokens=max_new_tokens, temperature=temperature, seed=seed)
    return converse(shared.terminal, opened(shared.terminal, shared.workspace, bundle, model), earlier, sampling)


@command(app, "eval")
def evaluate(
    shared: Shared,
    bundle: BundlePath,
    text: Annotated[Path | None, typer.Option(help="A text file to score on.")] = None,
    model: Annotated[
        str | None, typer.Option(help="The float checkpoint, if it moved or BUNDLE is a bare .pte.")
    ] = None,
    adapter: Annotated[str | None, typer.Option(help="Its adapter, if this workspace has no copy of it.")] = None,
    examples: Annotated[
        list[str] | None, typer.Option(help="Conversations that end with the expected answer. May be repeated.")
    ] = None,
    match: Annotated[Match | None, typer.Option(help="Default: the release's, or else exact.")] = None,
    windows: Annotated[int, typer.Option(min=1, help="How many windows, from the start of the text.")] = 16,
    window_tokens: Annotated[int, typer.Option(min=8, help="The second half of each window is scored.")] = 512,
    task: Annotated[list[str] | None, typer.Option(help="An lm-eval task. May be repeated.")] = None,
    task_folder: Annotated[Path | None, typer.Option(help="A folder with lm-eval tasks of your own.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Most examples of each task.")] = None,
) -> int:
    """Score a bundle against its float model."""
    tasks = [name.strip() for names in task or [] for name in names.split(",") if name.strip()]
    exam = Exam(text, windows, window_tokens, tasks, task_folder, limit, examples or [], match and match.value)
    return evaluate_bundle(shared.terminal, shared.workspace, bundle, model, adapter, exam)


@command(app)
def inspect(shared: Shared, path: Annotated[Path, typer.Argument(metavar="BUNDLE_OR_PTE")]) -> int:
    """Show methods, shapes, delegation, encodings and which stock runner accepts a file."""
    return inspect_path(shared.terminal, path)


@command(app)
def doctor(shared: Shared) -> int:
    """Show what is installed and usable."""
    return examine(shared.terminal, shared.workspace)


@command(app)
def gc(
    shared: Shared,
    everything: Annotated[bool, typer.Option("--all", help="Also those that the latest runs used.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be freed.")] = False,
) -> int:
    """Free the artifacts that neither a pipeline's latest run nor a release needs."""
    return free_space(shared.terminal, shared.workspace, everything, dry_run)


def main() -> None:
    for name in ("DO_NOT_TRACK", "DVC_NO_ANALYTICS", "HF_HUB_DISABLE_TELEMETRY"):
        os.environ[name] = "1"
    set_threshold(200_000, 20, 20)  # at the default rate, collecting takes a quarter of the time of imports
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(invoke(sys.argv[1:]))


def invoke(arguments: list[str]) -> int:
    """Run a command line and return its exit code. No failure leaves here as a traceback."""
    terminal = Terminal(as_json=False)
    shared = Shared(terminal, default_root())
    try:
        code = app(arguments or ["--help"], prog_name="pteline", obj=shared, standalone_mode=False) or 0
        if code == 128 + signal.SIGINT:  # typer's way to report it
            raise KeyboardInterrupt
        return code
    except typer.TyperException as error:
        terminal.as_json = "--json" in arguments
        reason = error.format_message() if hasattr(error, "format_message") else str(error)
        failure: PtelineError = InputError(f"{reason} Add --help to see the options.")
    except (KeyboardInterrupt, typer.Abort):
        failure = INTERRUPTED
    except Exception as error:
        if os.environ.get("PTELINE_TRACEBACK"):
            raise
        failure = as_named_error(error) or PtelineError(
            f"{type(error).__name__}: {error} (set PTELINE_TRACEBACK=1 for the details)"
        )
    terminal.error(failure)
    return failure.exit_code
