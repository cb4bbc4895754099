"""`pteline serve`."""

from pathlib import Path

from pteline.addresses import without_secrets
from pteline.cli.terminal import Terminal
from pteline.config import Config, load_config
from pteline.errors import InputError
from pteline.flows.connection import Address
from pteline.flows.serving import check_address, serve
from pteline.pipeline.watching import sight
from pteline.request.resolving import open_stores
from pteline.store.workspace import Workspace


def serve_configs(terminal: Terminal, root: Path, paths: list[Path], address: Address) -> int:
    check_address(address)
    workspace, configs = Workspace(root), _load(paths)
    for config in configs.values():
        open_stores(config, workspace, list(config.targets))
        if sight(config).is_empty:
            terminal.note(f"note: {config.name} has no checkpoint at {config.model.source} yet.", "yellow")
    with workspace.in_use():  # only briefly, so that `gc` can work between runs
        logs = workspace.logs / "serve"
        logs.mkdir(parents=True, exist_ok=True)
    terminal.divert_noise(logs / "pteline.log")

    def show(api: str) -> None:
        api = without_secrets(api)
        ui, names = api.rstrip("/").removesuffix("/api"), [config.name for config in configs.values()]
        deployments = [f"pteline-{flow}/{name}" for name in names for flow in ("export", "watch")]
        terminal.document({"ui": ui, "api": api, "deployments": deployments, "logs": str(logs)})
        terminal.say(f"Serving at {ui}", "bold green")
        terminal.table(["", ""], [(config.name, _rhythm(config)) for config in configs.values()])
        terminal.say(f"Logs are in {logs}. Stop with Ctrl-C.")

    try:
        serve(list(configs), workspace, logs, address, show)
    except KeyboardInterrupt:
        terminal.say("Stopped. The schedules are paused, and finished steps are kept.")
    return 0


def _load(paths: list[Path]) -> dict[Path, Config]:
    configs = {path.expanduser().absolute(): load_config(path) for path in paths}
    owners: dict[str, Path] = {}
    for path, config in configs.items():
        if (other := owners.setdefault(config.name, path)) != path:
            raise InputError(f"{other} and {path} both have the name '{config.name}'. Give each its own.")
    return configs


def _rhythm(config: Config) -> str:
    if not (schedule := config.schedule):
        return "runs when you start it; it has no `schedule`"
    return (
        f"watched at {schedule.cron} ({schedule.timezone})"
        if schedule.cron
        else f"watched every {schedule.interval:g} s"
    )
