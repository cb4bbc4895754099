"""The keys of a target that say where it is measured, how, and how fast it must be."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from pteline.records import Seconds, Settings

HOST = "host"
_SOC = re.compile(r"[A-Za-z]{2,3}\d{3,4}\w*")


def _listed(given: Any) -> Any:
    return given if isinstance(given, list) else re.split(r"[,\s]+", str(given).strip(", "))


def _as_typed(given: Any) -> Any:
    if not isinstance(given, str):
        raise ValueError("YAML reads this serial as a number, which can change it. Put it in quotes.")
    return given.strip()


Serial = Annotated[str, BeforeValidator(_as_typed)]
Counts = Annotated[list[PositiveInt], BeforeValidator(_listed), AfterValidator(lambda given: sorted(set(given)))]


class DeviceChoice(Settings):
    local: bool = False  # this machine, with no lab
    lab: str | None = None
    serial: Serial | None = None  # `host` is a lab's own machine
    soc: Annotated[str, AfterValidator(str.upper)] | None = None
    timeout: Annotated[Seconds, Field(gt=0)] = 1800  # for a lab to take the run

    @model_validator(mode="before")
    @classmethod
    def _from_one_word(cls, given: Any) -> Any:
        if isinstance(given, dict):
            if given.get("local") and any(given.get(key) for key in ("lab", "serial", "soc")):
                raise ValueError("`local` is this machine, so it goes with no lab, serial or soc.")
            return given
        if (word := str(given).strip()).lower() in (HOST, "any"):
            return {"local": word.lower() == HOST}
        if not _SOC.fullmatch(word):
            raise ValueError("write host, any, a SoC such as SM8650, or the keys lab, serial and soc.")
        return {"soc": word}

    @property
    def is_host(self) -> bool:
        return self.local or self.serial == HOST

    def __str__(self) -> str:
        given = [f"{key} {value}" for key in ("lab", "serial", "soc") if (value := getattr(self, key))]
        return "this machine" if self.local else ", ".join(given) or "any lab's device"


class Benchmark(Settings):
    prompt_tokens: Counts = []
    new_tokens: int | None = Field(default=None, ge=2)
    repeats: int = Field(default=5, ge=1, le=100)
    note: str = ""  # a change measures again

    def fitted(self, context: int, longest_prompt: int) -> "Benchmark":
        defaults = {"prompt_tokens": [min(256, context // 2, longest_prompt)], "new_tokens": min(32, context // 4)}
        return self.model_copy(update={key: getattr(self, key) or value for key, value in defaults.items()})


class Sweep(Settings):
    prefill_ar_len: Counts = []
    num_sharding: Counts = []
    ngram: Counts = []
    window: Counts = []
    gcap: Counts = []


class DeviceGates(Settings):
    min_decode_tps: PositiveFloat | None = None
    max_ttft_ms: PositiveFloat | None = None
    require_device: bool | None = None

    def over(self, shared: "DeviceGates") -> "DeviceGates":
        """These gates alone, with `shared` filling what is not set."""
        pairs = {key: (getattr(self, key), getattr(shared, key)) for key in DeviceGates.model_fields}
        return DeviceGates(**{key: theirs if ours is None else ours for key, (ours, theirs) in pairs.items()})

    @property
    def keys_set(self) -> list[str]:
        return [key for key in DeviceGates.model_fields if getattr(self, key)]
