"""`pteline releases`."""

from pathlib import Path
from typing import Any

from pteline.addresses import folder_for
from pteline.cli.shelf import Shelf, Slot, channel_name, version_or_channel
from pteline.cli.terminal import Terminal, size
from pteline.errors import InputError
from pteline.files import file_digest
from pteline.store.channels import promote, roll_back
from pteline.store.differences import differences, figures_of
from pteline.store.entries import LATEST, STABLE, Channel, Entry
from pteline.store.pulling import pull
from pteline.store.verification import REPAIR_ADVICE, verify

_SHORT_DIGEST = 12


def show_all(terminal: Terminal, shelf: Shelf, only: str | None) -> int:
    rows = []
    for slot in shelf.slots:
        channels = slot.store.channels()
        for version in slot.store.versions():
            row = _row(slot, version, slot.store.entry(version), channels)
            rows += [row] if not only or channel_name(only) in row["channels"] else []
    terminal.document({"remote": shelf.remote, "releases": rows})
    if not rows:
        terminal.say(f"{shelf.remote} has no such release. For another store, pass --remote.")
        return 0
    terminal.table(["name", "target", "version", "created (UTC)", "size", "KL", "channels"], map(_cells, rows))
    return 0


def show_one(terminal: Terminal, shelf: Shelf, which: int | str, file: Path | None) -> int:
    slot, entry = _having(shelf, file) if file else (shelf.only(), shelf.only().store.find(which))
    row, manifest = _row(slot, entry.version, entry, slot.store.channels()), entry.manifest
    terminal.document(row | {"manifest": manifest.model_dump(mode="json")})
    inputs, code, figures, config = manifest.inputs, manifest.code, figures_of(entry), manifest.config
    facts = {
        "channels": ", ".join(row["channels"]),
        "created": f"{manifest.created:%Y-%m-%d %H:%M:%S} UTC",
        "location": row["location"],
        "quality": f"KL {figures['kl']:.4f}, perplexity {figures['perplexity']:.2f}, top-1 {figures['top1']:.1%}",
        "target": ", ".join(f"{key} {value}" for key, value in manifest.options.items() if value is not None),
        "source": inputs.source,
        "repository": inputs.repo,
        "revision": inputs.revision,
        "checkpoint": inputs.checkpoint,
        "calibration": f"{inputs.calibration_text} ({', '.join(config['calibration']['data']) or 'built-in'})",
        "validation": f"{inputs.validation_text} ({', '.join(config['validation']['data']) or 'built-in'})",
        "project commit": code.project_commit,
        "pteline's code": code.pteline,
        "versions": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
        "stock runner": manifest.runner.command,
        "runner's notes": " ".join(manifest.runner.notes),
    }
    facts |= {name: f"{file.sha256} ({size(file.size)})" for name, file in sorted(entry.files.items())}
    terminal.say(f"{slot}: version {entry.version}", "bold")
    terminal.table(["", ""], [(key, value) for key, value in facts.items() if value])
    return 0


def pull_one(terminal: Terminal, shelf: Shelf, which: int | str, to: Path) -> int:
    slot, to = shelf.only(), folder_for("--to", to)
    entry = slot.store.find(which)
    with terminal.progress() as bars:
        bars.show(f"pulling version {entry.version}")
        pull(slot.store, entry, to)
    terminal.document(_named(slot, entry.version) | {"identity": entry.identity, "bundle": str(to)})
    terminal.say(f"{slot}: version {entry.version} is in {to}, verified.")
    return 0


def promote_one(terminal: Terminal, shelf: Shelf, which: int | str, channel: str, force: bool) -> int:
    slot, name = shelf.only(), channel_name(channel)
    before, entry = slot.store.channel(name), slot.store.find(which)
    now = promote(slot.store, entry, name, force=force, margins=shelf.margins)
    earlier = slot.store.entry(before.version) if before and name == STABLE else None
    if earlier and earlier.manifest.inputs.validation_text != entry.manifest.inputs.validation_text:
        terminal.note(
            f"warning: version {earlier.version} was validated on other text, so no margin applied.", "yellow"
        )
    return _show_move(terminal, slot, name, before, now)


def roll_one_back(terminal: Terminal, shelf: Shelf, channel: str | None, version: int | None) -> int:
    slot = shelf.only()
    name = channel_name(channel or (STABLE if STABLE in slot.store.channel_names() else LATEST))
    before = slot.store.required_channel(name)
    return _show_move(terminal, slot, name, before, roll_back(slot.store, name, before, version))


def verify_all(terminal: Terminal, shelf: Shelf, which: int | str | None) -> int:
    results = {}
    for slot in shelf.slots:
        version = slot.store.required_channel(which).version if isinstance(which, str) else which
        if version and version not in slot.store.versions():
            raise slot.store.no_such_version(version)
        with terminal.progress() as bars:
            bars.show(f"reading {slot}")
            results[slot.target] = result = verify(slot.store, version)
        verdict = "damaged" if result.problems else "whole"
        terminal.say(f"{slot}: {verdict} ({len(result.checked)} checked)", "bold red" if result.problems else "green")
        terminal.table(["", ""], [(problem.problem, problem.key) for problem in result.problems])
        for number in result.unfinished:
            terminal.say(f"  version {number} is being published, or its publisher was stopped.")
    is_whole = not any(result.problems for result in results.values())
    targets = {target: result.model_dump() for target, result in results.items()}
    terminal.document({"name": shelf.slots[0].name, "ok": is_whole, "targets": targets})
    if not is_whole:
        terminal.note(f"error: objects are missing or altered. {REPAIR_ADVICE} `promote` sets a channel anew.", "red")
    return 0 if is_whole else 1


def compare(terminal: Terminal, shelf: Shelf, first: str | None, second: str | None) -> int:
    slot = shelf.only()
    new = slot.store.find(version_or_channel(second or LATEST))
    old = slot.store.find(version_or_channel(first) if first else _predecessor(slot, new))
    found = differences(old, new)
    versions = {"name": slot.name, "target": slot.target, "old": old.version, "new": new.version}
    terminal.document(versions | {"differences": [difference.model_dump(mode="json") for difference in found]})
    rows = [(difference.key, _brief(difference.old), _brief(difference.new)) for difference in found]
    terminal.table([str(slot), f"version {old.version}", f"version {new.version}"], rows or [("nothing differs",)])
    return 0


def _predecessor(slot: Slot, entry: Entry) -> int:
    stable = slot.store.channel(STABLE)
    if stable and stable.version != entry.version:
        return stable.version
    earlier = (slot.store.entry(version) for version in reversed(slot.store.versions()) if version < entry.version)
    if found := next((other for other in earlier if other and other.finished), None):
        return found.version
    raise InputError(f"{slot} has nothing before version {entry.version}. Name the two versions to compare.")


def _having(shelf: Shelf, file: Path) -> tuple[Slot, Entry]:
    if not file.is_file():
        raise InputError(f"--file: {file} is not a file. Give one from a bundle, such as its model.pte.")
    digest = file_digest(file)
    for slot in shelf.slots:
        for entry in filter(None, map(slot.store.entry, slot.store.versions())):
            if any(facts.sha256 == digest for facts in entry.files.values()):
                return slot, entry
    raise InputError(f"{file} is in no release of {shelf.slots[0].name} in {shelf.remote}. Check NAME and --remote.")


def _show_move(terminal: Terminal, slot: Slot, name: str, before: Channel | None, now: Channel) -> int:
    previous = before.version if before else None
    terminal.document(_named(slot, now.version) | {"channel": name, "previous_version": previous})
    history = "" if previous is None else ", as it did" if previous == now.version else f", in place of {previous}"
    terminal.say(f"{slot}: {name} points to version {now.version}{history}.")
    return 0


def _named(slot: Slot, version: int) -> dict[str, Any]:
    return {"name": slot.name, "target": slot.target, "version": version}


def _row(slot: Slot, version: int, entry: Entry | None, channels: dict[str, Channel]) -> dict[str, Any]:
    return _named(slot, version) | {
        "state": "damaged" if not entry else "published" if entry.finished else "unfinished",
        "channels": [name for name, channel in channels.items() if channel.version == version],
        "identity": entry and entry.identity,
        "created": entry and entry.manifest.created.isoformat(),
        "location": entry and f"{slot.store.location}/{entry.folder_name}",
        "metrics": entry and figures_of(entry),
    }


def _cells(row: dict[str, Any]) -> list[str]:
    metrics, remarks = row["metrics"], row["channels"] + [f"({row['state']})"] * (row["state"] != "published")
    figures = (
        [row["created"][:16].replace("T", " "), size(metrics["size_bytes"]), f"{metrics['kl']:.4f}"] if metrics else []
    )
    return [row["name"], row["target"], str(row["version"]), *(figures or ["", "", ""]), ", ".join(remarks)]


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    is_digest = isinstance(value, str) and len(value) == 64 and value.isalnum()
    return "" if value is None else str(value)[: _SHORT_DIGEST if is_digest else None]
