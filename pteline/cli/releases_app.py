"""The commands under `pteline releases`, and their options."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pteline import releases
from pteline.cli import releases as shows
from pteline.cli.options import Shared, command
from pteline.store.entries import STABLE

app = typer.Typer(help="List, fetch, promote and check releases.", rich_markup_mode=None)

_NAME_HELP = "A release's name; or its config, which also gives the remote."
Name = Annotated[str, typer.Argument(metavar="NAME", help=_NAME_HELP)]
Target = Annotated[str | None, typer.Option(help="Needed where there are several.")]
AnyTarget = Annotated[str | None, typer.Option(help="Default: all.")]
Remote = Annotated[str | None, typer.Option(help="A folder or s3://bucket/folder. Default: the workspace's store.")]
Channel = Annotated[str | None, typer.Option(help="The release that this channel points to. Default: latest.")]
Note = Annotated[str | None, typer.Option(help="Why, for the channel's history.")]
Version = Annotated[int | None, typer.Option(min=1, help="A release by its number.")]


def _where(shared: Shared, target: str | None, remote: str | None) -> dict[str, Any]:
    return {"target": target, "remote": remote, "workspace": shared.workspace}


@command(app, "list")
def list_releases(
    shared: Shared,
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help=f"{_NAME_HELP} Default: all.")] = None,
    target: AnyTarget = None,
    channel: Annotated[str | None, typer.Option(help="Only the release that this channel points to.")] = None,
    remote: Remote = None,
) -> int:
    """Show every release, with its channels and figures."""
    return shows.show_listing(shared.terminal, releases.list(name, channel=channel, **_where(shared, target, remote)))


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
    shown = releases.show(name, channel=channel, version=version, file=file, **_where(shared, target, remote))
    return shows.show_release(shared.terminal, shown)


@command(app)
def pull(
    shared: Shared,
    name: Name,
    to: Annotated[Path, typer.Option(metavar="DIR", help="The folder to put the bundle's files in.")],
    target: Target = None,
    channel: Channel = None,
    version: Version = None,
    for_app: Annotated[bool, typer.Option("--app", help="Only what an app ships, and prompts for its tests.")] = False,
    remote: Remote = None,
) -> int:
    """Download a release and verify it."""
    with shared.terminal.busy("pulling"):
        pulled = releases.pull(
            name,
            to,
            channel=channel,
            version=version,
            app=for_app,
            target=target,
            remote=remote,
            workspace=shared.workspace,
        )
    return shows.show_pulled(shared.terminal, pulled)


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
    note: Note = None,
    remote: Remote = None,
) -> int:
    """Verify a release, and point a channel to it."""
    moved = releases.promote(
        name,
        channel=channel,
        version=version,
        origin=origin,
        force=force,
        note=note,
        target=target,
        remote=remote,
        workspace=shared.workspace,
    )
    return shows.show_move(shared.terminal, moved)


@command(app)
def rollback(
    shared: Shared,
    name: Name,
    target: Target = None,
    channel: Annotated[str | None, typer.Option(help="Default: stable if there is one, or else latest.")] = None,
    version: Annotated[int | None, typer.Option(min=1, help="Default: where the channel was before.")] = None,
    note: Note = None,
    remote: Remote = None,
) -> int:
    """Point a channel back to an earlier release."""
    moved = releases.rollback(name, channel=channel, version=version, note=note, **_where(shared, target, remote))
    return shows.show_move(shared.terminal, moved)


@command(app)
def history(
    shared: Shared,
    name: Name,
    target: Target = None,
    channel: Annotated[str | None, typer.Option(help="Default: all.")] = None,
    remote: Remote = None,
) -> int:
    """Show who moved each channel, when and why."""
    return shows.show_history(
        shared.terminal,
        releases.history(name, channel=channel, **_where(shared, target, remote)),
    )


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
    with shared.terminal.busy("reading"):
        found = releases.verify(name, channel=channel, version=version, **_where(shared, target, remote))
    return shows.show_verification(shared.terminal, found)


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
    return shows.show_comparison(
        shared.terminal,
        releases.diff(name, old or channel, new, **_where(shared, target, remote)),
    )
