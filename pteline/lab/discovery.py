"""The devices that a lab has now."""

import re

from pteline.device.orders import Offer
from pteline.errors import LabError
from pteline.lab.adb import Adb
from pteline.lab.config import AndroidConfig, LabConfig
from pteline.lab.host import host_offer
from pteline.lab.kits import architectures_of, runners_of, tools_of

_PROPERTY = re.compile(r"\[(.+?)\]: \[(.*)\]")
# Android names the SoC from version 12. Before that it gives only Qualcomm's code name.
_PLATFORMS = {"lahaina": "SM8350", "taro": "SM8450", "kalama": "SM8550", "pineapple": "SM8650", "sun": "SM8750"}
_ADVICE = {
    "offline": "Reconnect it",
    "unauthorized": "Allow USB debugging on its screen",
    "no permissions": "Add a udev rule for it",
    "missing": "Connect it",
}


def find_devices(lab: LabConfig, known: list[Offer]) -> list[Offer]:
    """Phones that are `known` to be ready are not asked again, since one may be in the middle of a timed run."""
    offers = [host_offer(lab.name)] if lab.offers_host else []
    if config := lab.android:
        states, ready = Adb(config).devices(), {offer.serial: offer for offer in known if not offer.problem}
        for serial in config.serials or states:
            if (state := states.get(serial, "missing")) != "device":
                advice = next((f". {text}" for start, text in _ADVICE.items() if state.startswith(start)), "")
                offers.append(_unusable(lab.name, serial, f"adb has it as {state.partition(' (')[0]}{advice}"))
            else:
                offers.append(ready.get(serial) or describe_phone(lab.name, config, serial))
    return offers


def describe_phone(lab: str, config: AndroidConfig, serial: str) -> Offer:
    try:
        matches = map(_PROPERTY.fullmatch, Adb(config, serial).lines("getprop"))
    except LabError as error:
        return _unusable(lab, serial, str(error))
    properties = {match[1]: match[2] for match in matches if match}
    named = properties.get("ro.soc.model", "").upper()
    soc = re.sub(r"^(SM\d{4}).*", r"\1", named) or _PLATFORMS.get(properties.get("ro.board.platform", ""))
    return Offer(
        lab=lab,
        serial=serial,
        identity=f"android {properties.get('ro.serialno') or serial}",
        product=f"{properties.get('ro.product.model', 'a device')}, Android "
        + properties.get("ro.build.version.release", "of unknown version"),
        soc=config.socs.get(serial, soc),
        architectures=architectures_of(config),
        runners=runners_of(config),
        tools=tools_of(config),
    )


def _unusable(lab: str, serial: str, problem: str) -> Offer:
    return Offer(lab=lab, serial=serial, identity=f"android {serial}", problem=problem)
