"""How much worse than `stable` a release may be. The gates and `promote` both ask here."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeFloat

from pteline.records import Record, Settings, Share
from pteline.store.bundle import EXAMPLES, TaskScore
from pteline.store.entries import Entry

_DIGITS = 9  # 0.95 less 0.1 must admit 0.85


class Margins(Settings):
    max_kl_increase: NonNegativeFloat | None = None  # nats a token
    max_ppl_increase: NonNegativeFloat | None = None  # a share of stable's perplexity
    max_pass_rate_drop: Share | None = None
    max_task_drop: NonNegativeFloat | None = None  # in each lm-eval task's own metric

    @classmethod
    def within(cls, section: Mapping[str, Any]) -> "Margins":
        return Margins(**{key: section.get(key) for key in Margins.model_fields})

    @property
    def has_margin(self) -> bool:
        return any(getattr(self, key) is not None for key in Margins.model_fields)


class Standing(Record):
    """What margins compare."""

    kl: float
    perplexity: float
    validation_text: str
    tasks: list[TaskScore]

    @classmethod
    def of(cls, entry: Entry) -> "Standing":
        manifest = entry.manifest
        return cls(**manifest.score, validation_text=manifest.inputs.validation_text, tasks=manifest.tasks)


class Limit(NamedTuple):
    key: str
    what: str
    value: float
    bound: float
    unit: Literal["kl", "perplexity", "score"]
    is_floor: bool = False

    @property
    def holds(self) -> bool:
        return self.value >= self.bound if self.is_floor else self.value <= self.bound


class Baseline(Record):
    version: int
    stable: Standing
    margins: Margins

    @classmethod
    def of(cls, stable: Entry, margins: Margins) -> "Baseline":
        return cls(version=stable.version, stable=Standing.of(stable), margins=margins)

    def limits(self, new: Standing) -> list[Limit]:
        return [each for each in self._compared(new) if isinstance(each, Limit)]

    def gaps(self, new: Standing) -> list[str]:
        """Return a warning for the margins that cannot be applied."""
        return list(dict.fromkeys(each for each in self._compared(new) if isinstance(each, str)))

    def _compared(self, new: Standing) -> Iterator[Limit | str]:
        old, margins, whose = self.stable, self.margins, f"Stable, version {self.version},"

        def beside(title: str, figure: float, key: str) -> tuple[str, str]:
            return key, f"{title}, beside {figure:.4g} in stable, version {self.version} (publish.{key}),"

        kl, share = margins.max_kl_increase, margins.max_ppl_increase
        if old.validation_text != new.validation_text and (kl, share) != (None, None):
            yield f"{whose} was validated on other text, so no margin on KL or perplexity was applied."
            kl = share = None
        if kl is not None:
            yield Limit(*beside("KL", old.kl, "max_kl_increase"), new.kl, old.kl + kl, "kl")
        if share is not None:
            most = old.perplexity * (1 + share)
            yield Limit(*beside("perplexity", old.perplexity, "max_ppl_increase"), new.perplexity, most, "perplexity")
        before, after = ({score.name: score for score in each.tasks} for each in (old, new))
        for name, score in (before | after).items():
            key = "max_pass_rate_drop" if name == EXAMPLES else "max_task_drop"
            if (drop := getattr(margins, key)) is None:
                continue
            if name not in before.keys() & after.keys() or before[name].digest != score.digest:
                on = "examples" if name == EXAMPLES else name
                yield f"{whose} and this release were not scored on the same {on}, so publish.{key} was not applied."
                continue
            bound = round(before[name].value + (-drop if score.higher_is_better else drop), _DIGITS)
            what, value = beside(score.title, before[name].value, key), round(score.value, _DIGITS)
            yield Limit(*what, value, bound, "score", score.higher_is_better)
