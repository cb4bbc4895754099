"""`pteline lab`."""

import contextlib
from pathlib import Path

from pteline.cli.terminal import Terminal
from pteline.device.orders import Offer
from pteline.errors import InputError, LabError
from pteline.flows.connection import join
from pteline.lab.config import LabConfig, load_lab
from pteline.lab.discovery import find_devices
from pteline.lab.kits import check_kits
from pteline.store.workspace import Workspace


def lab_command(terminal: Terminal, root: Path, words: list[str]) -> int:
    match words:
        case ["list"]:
            return _list(terminal)
        case ["check", config, bundle]:
            from pteline.cli.lab_check import check_devices

            return check_devices(terminal, *_opened(Path(config)), Path(bundle))
        case [config] if config != "check":
            return _work(terminal, Workspace(root), *_opened(Path(config)))
    raise InputError("Write `pteline lab CONFIG`, `pteline lab list` or `pteline lab check CONFIG BUNDLE`.")


def _opened(path: Path) -> tuple[LabConfig, list[Offer]]:
    lab = load_lab(path)
    try:
        if lab.android:
            check_kits(lab.android)
        return lab, find_devices(lab, [])
    except (InputError, LabError) as error:
        raise InputError(f"{path}: {str(error).rstrip('.')}.") from None


def _work(terminal: Terminal, workspace: Workspace, lab: LabConfig, offers: list[Offer]) -> int:
    join()
    from pteline.flows.lab_worker import LabWorker

    def show() -> None:
        terminal.document({"lab": lab.name, "devices": list(map(_described, offers)), "logs": str(logs)})
        terminal.say(f"The lab {lab.name} takes runs. Stop with Ctrl-C.", "bold green")
        _show(terminal, [(offer, offer.problem or "ready") for offer in offers])

    with workspace.in_use(), contextlib.suppress(KeyboardInterrupt):
        logs = workspace.new_log_folder()
        terminal.divert_noise(logs / "pteline.log")
        LabWorker(lab, offers, workspace, terminal.note).work(logs, show)
    terminal.say("Stopped.")
    return 0


def _list(terminal: Terminal) -> int:
    join()
    from pteline.flows.leases import labs_and_leases

    labs, leased = labs_and_leases()
    states = [
        (offer, "offline" if not lab.is_online else offer.problem or ("busy" if offer.identity in leased else "ready"))
        for lab in labs
        for offer in lab.offers
    ]
    documents = [
        {
            "name": lab.name,
            "online": lab.is_online,
            "devices": [_described(offer) | {"busy": offer.identity in leased} for offer in lab.offers],
        }
        for lab in labs
    ]
    terminal.document({"labs": documents})
    _show(terminal, states)
    return 0


def _described(offer: Offer) -> dict[str, object]:
    return offer.model_dump(mode="json", include={"serial", "product", "soc", "runners", "tools", "problem"})


def _show(terminal: Terminal, states: list[tuple[Offer, str]]) -> None:
    rows = [(o.lab, o.serial, o.product, o.soc or "", ", ".join(o.runners), state) for o, state in states]
    terminal.table(["lab", "serial", "device", "SoC", "runs", "state"], rows) if rows else terminal.say("No devices.")
