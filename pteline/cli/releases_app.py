"""The commands under `pteline releases`, and their options."""

from pathlib import Path
from typing import Annotated

import typer

from pteline.cli import releases
from pteline.cli.options import Shared, command
from pteline.cli.shelf import open_shelf, which_release
from pteline.store.entries import STABLE

app = typer.Typer(help="List, fetch, promote and check releases.", rich_markup_mode=None)

_NAME_HELP = "A release's name; or its config, which also gives the remote."
Name = Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP)]
Target = Annotated[str | None, typer.Option(help="Needed where there are several.")]
AnyTarget = Annotated[str | None, typer.Option(help="Default: all.")]
Remote = Annotated[str | None, typer.Option(help="A folder or s3://bucket/folder. Default: the workspace's store.")]
Channel = Annotated[str | None, typer.Option(help="The release that this channel points to. Default: latest.")]
Version = Annotated[int | None, typer.Option(min=1, help="A release by its number.")]


@command(app, "list")
def list_releases(
    shared: Shared,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=f"{_NAME_HELP} Default: all.")] = None,
    target: AnyTarget = None,
    channel: Annotated[str | None, typer.Option(help="Only the release that this channel points to.")] = None,
    remote: Remote = None,
) -> int:
    """Show every release, with its channels and figures."""
    return releases.show_all(shared.terminal, open_shelf(name, target, remote, shared.workspace), channel)


@command(app)
def show(
    shared: Shared,
    name: Name,
    target: Target = None,
    channel: Channel = None,
    version: Version = None,
    file: Annotated[Path | None, typer.Option(help="The release that has this file, such as a phone's .pte.")] = None,
    remote: Remote = None,
) -> int:
    """Show which weights, data and code made a release."""
    shelf = open_shelf(name, target, remote, shared.workspace)
    return releases.show_one(shared.terminal, shelf, which_release(channel, version, file), file)


@command(app)
def pull(
    shared: Shared,
    name: Name,
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to put the bundle's files in.")],
    target: Target = None,
    channel: Channel = None,
    version: Version = None,
    remote: Remote = None,
) -> int:
    """Download a release and verify it."""
    shelf = open_shelf(name, target, remote, shared.workspace)
    return releases.pull_one(shared.terminal, shelf, which_release(channel, version), to)


@command(app)
def promote(
    shared: Shared,
    name: Name,
    target: Target = None,
    channel: Annotated[str, typer.Option(help="The channel to move.")] = STABLE,
    version: Version = None,
    origin: Annotated[str | None, typer.Option("--from", help="The release of this channel. Default: latest.")] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if it is worse than stable by more than a margin.")
    ] = False,
    remote: Remote = None,
) -> int:
    """Verify a release, and point a channel to it."""
    shelf = open_shelf(name, target, remote, shared.workspace)
    return releases.promote_one(shared.terminal, shelf, which_release(origin, version), channel, force)


@command(app)
def rollback(
    shared: Shared,
    name: Name,
    target: Target = None,
    channel: Annotated[str | None, typer.Option(help="Default: stable if there is one, or else latest.")] = None,
    version: Annotated[int | None, typer.Option(min=1, help="Default: where the channel was before.")] = None,
    remote: Remote = None,
) -> int:
    """Point a channel back to an earlier release."""
    shelf = open_shelf(name, target, remote, shared.workspace)
    return releases.roll_one_back(shared.terminal, shelf, channel, version)


@command(app)
def verify(
    shared: Shared,
    name: Name,
    target: AnyTarget = None,
    channel: Annotated[str | None, typer.Option(help="Only the release that this channel points to.")] = None,
    version: Version = None,
    remote: Remote = None,
) -> int:
    """Read every object, and name those that are missing or altered."""
    shelf = open_shelf(name, target, remote, shared.workspace)
    return releases.verify_all(shared.terminal, shelf, which_release(channel, version) if channel or version else None)


@command(app)
def diff(
    shared: Shared,
    name: Name,
    old: Annotated[str | None, typer.Argument(help="A version or channel. Default: stable, or the one before.")] = None,
    new: Annotated[str | None, typer.Argument(help="A version or channel. Default: latest.")] = None,
    target: Target = None,
    channel: Annotated[str | None, typer.Option(help="The same as OLD.")] = None,
    remote: Remote = None,
) -> int:
    """Show what differs between two releases."""
    shelf = open_shelf(name, target, remote, shared.workspace)
    return releases.compare(shared.terminal, shelf, old or channel, new)
