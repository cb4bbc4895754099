"""Finding objects of a release store that are missing or altered."""

from typing import Literal

from pteline.errors import PtelineError
from pteline.records import Record
from pteline.store.entries import LATEST, Entry, FileFacts, channel_key, entry_key
from pteline.store.releases import ReleaseStore

REPAIR_ADVICE = "`pteline run` with the config and checkpoint that made a release repairs it."


class Problem(Record):
    key: str
    problem: Literal["missing", "altered"]


class Verified(Record):
    checked: list[int]
    unfinished: list[int]  # claimed by a publisher that is still at work, or was stopped; no channel points to them
    problems: list[Problem]


def verify(store: ReleaseStore, only: int | None = None) -> Verified:
    """Reads every byte."""
    channels = {name: store.channel(name) for name in store.channel_names()}  # first: they point only to older things
    checked, unfinished, problems, identities, wants_latest = [], [], [], {}, False
    for version in store.versions() if only is None else [only]:
        written, found = store.written_entry(version)
        if written and not written.finished:
            unfinished.append(version)
            identities[version] = ""
            continue
        checked.append(version)
        wants_latest |= not written or written.manifest.config.get("publish", {}).get("channel") in (None, LATEST)
        if written:
            problems += damaged_objects(store, written)
            identities[version] = written.identity
        else:
            problems.append(Problem(key=entry_key(version), problem="altered" if found else "missing"))
    if only is None and wants_latest and store.channel(LATEST) is None and LATEST not in channels:
        problems.append(Problem(key=channel_key(LATEST), problem="missing"))
    for name, channel in channels.items():
        if identities.get(channel.version, channel.identity) != channel.identity if channel else only is None:
            problems.append(Problem(key=channel_key(name), problem="altered"))
    return Verified(checked=checked, unfinished=unfinished, problems=problems)


def damaged_objects(store: ReleaseStore, entry: Entry) -> list[Problem]:
    problems = (problem_with(entry, name, store.measure(entry.key_of(name))) for name in entry.files)
    return [problem for problem in problems if problem]


def problem_with(entry: Entry, name: str, measured: FileFacts | None) -> Problem | None:
    if measured == entry.files[name]:
        return None
    return Problem(key=entry.key_of(name), problem="altered" if measured else "missing")


def check_whole(store: ReleaseStore, entry: Entry) -> None:
    if problems := damaged_objects(store, entry):
        raise damage_error(store, problems[0])


def damage_error(store: ReleaseStore, problem: Problem) -> PtelineError:
    return PtelineError(f"{store.location}/{problem.key} is {problem.problem}, so nothing was changed. {REPAIR_ADVICE}")
