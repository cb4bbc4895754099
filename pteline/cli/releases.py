"""How `pteline releases` shows its results."""

from pteline.api.results import Comparison, History, Listed, Listing, Moved, Pulled, Shown, Verification
from pteline.cli.terminal import Terminal, size
from pteline.store.verification import REPAIR_ADVICE

_SHORT_DIGEST = 12
_ACTIONS = {"publish": "published", "promote": "promoted", "force": "forced", "rollback": "rolled back", None: ""}


def show_listing(terminal: Terminal, listing: Listing) -> int:
    terminal.document(listing)
    headers = ["name", "target", "version", "created (UTC)", "size", "KL", "pass rate", "channels", "note"]
    rows = list(map(_cells, listing.releases))
    if not rows:
        terminal.say(f"{listing.remote} has no such release. For another store, pass --remote.")
        return 0
    used = [column for column in range(len(headers)) if any(row[column] for row in rows)]
    terminal.table([headers[column] for column in used], ([row[column] for column in used] for row in rows))
    return 0


def show_release(terminal: Terminal, shown: Shown) -> int:
    terminal.document(shown)
    manifest, metrics = shown.manifest, shown.metrics
    assert metrics is not None
    facts = {
        "channels": ", ".join(shown.channels),
        "note": shown.note,
        "created": f"{manifest.created:%Y-%m-%d %H:%M:%S} UTC",
        "location": shown.location,
        "quality": f"KL {metrics.kl:.4f}, perplexity {metrics.perplexity:.2f}, top-1 {metrics.top1:.1%}",
        "tasks": "; ".join(map(str, manifest.tasks)),
        "target": ", ".join(f"{key} {value}" for key, value in manifest.options.items() if value is not None),
        **shown.origins,
        "repository": manifest.inputs.repo,
        "revision": manifest.inputs.revision,
        "checkpoint": manifest.inputs.checkpoint,
        "project commit": manifest.code.project_commit,
        "pteline's code": manifest.code.pteline,
        "versions": ", ".join(f"{name} {version}" for name, version in manifest.versions.items()),
        "stock runner": manifest.runner.command,
        "runner's notes": " ".join(manifest.runner.notes),
        "size": size(metrics.size_bytes),
        **dict(sorted(manifest.files.items())),
    }
    terminal.say(f"{shown.name}, {shown.target}: version {shown.version}", "bold")
    terminal.table(["", ""], [(key, value) for key, value in facts.items() if value])
    return 0


def show_pulled(terminal: Terminal, pulled: Pulled) -> int:
    terminal.document(pulled)
    channel = f", from the channel {pulled.channel}," if pulled.channel else ""
    terminal.say(f"{pulled.name}, {pulled.target}: version {pulled.version}{channel} is in {pulled.bundle}, verified.")
    return _warn(terminal, pulled.warnings)


def show_move(terminal: Terminal, moved: Moved) -> int:
    terminal.document(moved)
    previous = moved.previous_version
    history = "" if previous is None else ", as it did" if previous == moved.version else f", in place of {previous}"
    terminal.say(f"{moved.name}, {moved.target}: {moved.channel} points to version {moved.version}{history}.")
    return _warn(terminal, moved.warnings)


def show_history(terminal: Terminal, history: History) -> int:
    terminal.document(history)
    rows = [
        [
            f"{m.at:%Y-%m-%d %H:%M:%S}" if m.at else "",
            m.channel,
            str(m.version),
            _ACTIONS[m.action],
            m.by or "",
            m.note or "",
        ]
        for m in history.moves
    ]
    terminal.table(["when (UTC)", "channel", "version", "how", "who", "why"], rows)
    return 0


def show_verification(terminal: Terminal, verification: Verification) -> int:
    for target, result in verification.targets.items():
        verdict, style = ("damaged", "bold red") if result.problems else ("whole", "green")
        terminal.say(f"{verification.name}, {target}: {verdict} ({len(result.checked)} checked)", style)
        terminal.table(["", ""], [(problem.problem, problem.key) for problem in result.problems])
        for number in result.unfinished:
            terminal.say(f"  version {number} is being published, or its publisher was stopped.")
    terminal.document(verification)
    if not verification.ok:
        terminal.note(f"error: objects are missing or altered. {REPAIR_ADVICE} `promote` sets a channel anew.", "red")
    return 0 if verification.ok else 1


def show_comparison(terminal: Terminal, found: Comparison) -> int:
    terminal.document(found)
    rows = [(difference.key, _brief(difference.old), _brief(difference.new)) for difference in found.differences]
    headers = [f"{found.name}, {found.target}", f"version {found.old}", f"version {found.new}"]
    terminal.table(headers, rows or [("nothing differs",)])
    return 0


def _warn(terminal: Terminal, warnings: list[str]) -> int:
    for warning in warnings:
        terminal.note(f"warning: {warning}", "yellow")
    return 0


def _cells(row: Listed) -> list[str]:
    metrics, remarks = row.metrics, row.channels + [f"({row.state})"] * (row.state != "published")
    figures = [size(metrics.size_bytes), f"{metrics.kl:.4f}"] if metrics else ["", ""]
    rate = f"{metrics.pass_rate:.1%}" if metrics and metrics.pass_rate is not None else ""
    created = (row.created or "")[:16].replace("T", " ")
    return [row.name, row.target, str(row.version), created, *figures, rate, ", ".join(remarks), row.note or ""]


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.5g}"
    is_digest = isinstance(value, str) and len(value) == 64 and value.isalnum()
    return "" if value is None else str(value)[: _SHORT_DIGEST if is_digest else None]
