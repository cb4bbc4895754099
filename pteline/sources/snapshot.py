"""What a source holds at one moment, told without reading a weight."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from pteline.checkpoint.source import LOOSE_WEIGHTS, SMALL_FILES, WEIGHT_FORMS
from pteline.files import value_digest
from pteline.records import Record

_TRAINER_STATE = ["optimizer*", "scheduler*", "scaler*", "rng_state*"]


class Snapshot(Record):
    files: dict[str, str] = {}  # those that an export reads, each with a mark that changes when it does
    named: str | None = None  # if the source is one file and not its folder
    commit: str | None = None
    activity: dict[str, str] = {}  # copies of them that are on their way in

    @property
    def version(self) -> str:
        return value_digest([self.files, self.named])


def snapshot_from(
    marks: Mapping[str, str], named: str | None = None, commit: str | None = None, *, with_weights: bool = True
) -> Snapshot:
    """`marks` has the files of one folder. A trainer's logs and optimizer state are no part of a version."""

    def matching(patterns: list[str]) -> set[str]:
        return {name for name in marks if any(fnmatchcase(name, pattern) for pattern in patterns)}

    loose = matching([f"*{suffix}" for suffix in LOOSE_WEIGHTS]) - matching(_TRAINER_STATE)
    small, forms = matching(SMALL_FILES), [matching(patterns) for patterns in WEIGHT_FORMS]
    if named and named not in small:
        weights = next((form for form in forms if named in form), {named})
    else:
        weights = next(filter(None, [*forms, loose]), set()) if with_weights else set()
    files = {name: marks[name] for name in sorted(small | weights) if "/" not in name}
    # As rsync, browsers and the like name them: .model.safetensors.Xy12ab, model.safetensors.part
    activity = {name: mark for name, mark in marks.items() if name not in files and any(f in name for f in files)}
    return Snapshot(files=files, named=named, commit=commit, activity=activity)
