"""How much worse than `stable` a release may be."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat

from pteline.records import Record, Settings
from pteline.store.entries import Entry


class Margins(Settings):
    max_kl_increase: NonNegativeFloat | None = None  # nats a token
    max_ppl_increase: NonNegativeFloat | None = None  # a share of stable's perplexity

    @classmethod
    def within(cls, section: Mapping[str, Any]) -> "Margins":
        return Margins(**{key: section.get(key) for key in Margins.model_fields})

    @property
    def has_margin(self) -> bool:
        return self.max_kl_increase is not None or self.max_ppl_increase is not None


class Limit(NamedTuple):
    key: str
    figure: str  # a field of a score
    what: str
    most: float


class Baseline(Record):
    version: int
    kl: float
    perplexity: float
    is_comparable: bool  # scored on the same text
    margins: Margins

    def limits(self) -> list[Limit]:
        def limit(key: str, figure: str, title: str, most: float) -> Limit:
            beside = f"{getattr(self, figure):.4g} in stable, version {self.version} (publish.{key})"
            return Limit(key, figure, f"{title}, beside {beside},", most)

        kl, share, limits = self.margins.max_kl_increase, self.margins.max_ppl_increase, []
        if kl is not None:
            limits.append(limit("max_kl_increase", "kl", "KL", self.kl + kl))
        if share is not None:
            limits.append(limit("max_ppl_increase", "perplexity", "perplexity", self.perplexity * (1 + share)))
        return limits if self.is_comparable else []


def baseline_of(stable: Entry, margins: Margins, validation_text: str) -> Baseline:
    score = stable.manifest.score
    return Baseline(
        version=stable.version,
        kl=score["kl"],
        perplexity=score["perplexity"],
        is_comparable=stable.manifest.inputs.validation_text == validation_text,
        margins=margins,
    )
