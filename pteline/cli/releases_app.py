"""The commands under `pteline releases`, and their options."""

from pathlib import Path
from typing import Annotated

import typer

from pteline.cli import releases
from pteline.cli.options import Json, WorkspacePath
from pteline.cli.shelf import Shelf, open_shelf, which_release
from pteline.store.entries import STABLE

app = typer.Typer(help="List, fetch, promote and check releases.", rich_markup_mode=None)

_NAME_HELP = "A release's name; or its config, which also gives the remote."
Name = Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP)]
Target = Annotated[str | None, typer.Option(help="Needed where there are several.")]
AnyTarget = Annotated[str | None, typer.Option(help="Default: all.")]
Remote = Annotated[str | None, typer.Option(help="A folder or s3://bucket/folder. Default: the workspace's store.")]
Channel = Annotated[str | None, typer.Option(help="The release that this channel points to. Default: latest.")]
Version = Annotated[int | None, typer.Option(min=1, help="A release by its number.")]


def _shelf(
    context: typer.Context, name: str | None, target: str | None, remote: str | None, as_json: bool, root: Path | None
) -> Shelf:
    return open_shelf(name, target, remote, context.obj.given(as_json, root).workspace)


@app.command("list")
def list_releases(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=f"{_NAME_HELP} Default: all.")] = None,
    target: AnyTarget = None,
    channel: Annotated[str | None, typer.Option(help="Only the release that this channel points to.")] = None,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Show every release, with its channels and figures."""
    return releases.show_all(context.obj.terminal, _shelf(context, name, target, remote, as_json, workspace), channel)


@app.command()
def show(
    context: typer.Context,
    name: Name,
    target: Target = None,
    channel: Channel = None,
    version: Version = None,
    file: Annotated[Path | None, typer.Option(help="The release that has this file, such as a phone's .pte.")] = None,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Show which weights, data and code made a release."""
    shelf = _shelf(context, name, target, remote, as_json, workspace)
    return releases.show_one(context.obj.terminal, shelf, which_release(channel, version, file), file)


@app.command()
def pull(
    context: typer.Context,
    name: Name,
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to put the bundle's files in.")],
    target: Target = None,
    channel: Channel = None,
    version: Version = None,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Download a release and verify it."""
    shelf = _shelf(context, name, target, remote, as_json, workspace)
    return releases.pull_one(context.obj.terminal, shelf, which_release(channel, version), to)


@app.command()
def promote(
    context: typer.Context,
    name: Name,
    target: Target = None,
    channel: Annotated[str, typer.Option(help="The channel to move.")] = STABLE,
    version: Version = None,
    origin: Annotated[str | None, typer.Option("--from", help="The release of this channel. Default: latest.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it is worse than stable by more than a margin.")
    ] = False,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Verify a release, and point a channel to it."""
    shelf = _shelf(context, name, target, remote, as_json, workspace)
    return releases.promote_one(context.obj.terminal, shelf, which_release(origin, version), channel, force)


@app.command()
def rollback(
    context: typer.Context,
    name: Name,
    target: Target = None,
    channel: Annotated[str | None, typer.Option(help="Default: stable if there is one, or else latest.")] = None,
    version: Annotated[int | None, typer.Option(min=1, help="Default: where the channel was before.")] = None,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Point a channel back to an earlier release."""
    shelf = _shelf(context, name, target, remote, as_json, workspace)
    return releases.roll_one_back(context.obj.terminal, shelf, channel, version)


@app.command()
def verify(
    context: typer.Context,
    name: Name,
    target: AnyTarget = None,
    channel: Annotated[str | None, typer.Option(help="Only the release that this channel points to.")] = None,
    version: Version = None,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Read every object, and name those that are missing or altered."""
    shelf = _shelf(context, name, target, remote, as_json, workspace)
    return releases.verify_all(
        context.obj.terminal, shelf, which_release(channel, version) if channel or version else None
    )


@app.command()
def diff(
    context: typer.Context,
    name: Name,
    old: Annotated[str | None, typer.Argument(help="A version or channel. Default: stable, or the one before.")] = None,
    new: Annotated[str | None, typer.Argument(help="A version or channel. Default: latest.")] = None,
    target: Target = None,
    channel: Annotated[str | None, typer.Option(help="The same as OLD.")] = None,
    remote: Remote = None,
    as_json: Json = False,
    workspace: WorkspacePath = None,
) -> int:
    """Show what differs between two releases."""
    shelf = _shelf(context, name, target, remote, as_json, workspace)
    return releases.compare(context.obj.terminal, shelf, old or channel, new)
