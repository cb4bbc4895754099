"""A config's `schedule`: when the watch flow looks at the source."""

from datetime import datetime
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import Field, field_validator, model_validator

from pteline.records import Seconds, Settings

SETTLE_SECONDS = 30
_ALIASES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * 0", "@monthly": "0 0 1 * *"}


class Schedule(Settings):
    cron: str | None = None
    interval: Annotated[Seconds, Field(ge=1)] | None = None
    timezone: str = "UTC"
    settle: Seconds = SETTLE_SECONDS

    @model_validator(mode="before")
    @classmethod
    def _from_one_line(cls, given: Any) -> Any:
        if isinstance(given, dict | list):
            return given
        is_cron = str(given).startswith("@") or len(str(given).split()) > 2
        return {"cron" if is_cron else "interval": given}

    @field_validator("cron")
    @classmethod
    def _is_cron(cls, given: str | None) -> str | None:
        if given is None:
            return None
        fields = _ALIASES.get(given.strip().lower(), given).split()
        try:
            if len(fields) == 5 and next(CronSim(" ".join(fields), datetime.now())):
                return " ".join(fields)
        except (CronSimError, StopIteration):
            pass
        raise ValueError("write cron's five fields: minute, hour, day, month and weekday, as in '0 3 * * *'.")

    @field_validator("timezone")
    @classmethod
    def _is_zone(cls, given: str) -> str:
        try:
            return ZoneInfo(given).key
        except (KeyError, ValueError, OSError):
            raise ValueError("give a zone such as UTC or Europe/Berlin.") from None

    @model_validator(mode="after")
    def _has_one_rhythm(self) -> Self:
        if (self.cron is None) == (self.interval is None):
            raise ValueError("give either cron or interval.")
        return self
