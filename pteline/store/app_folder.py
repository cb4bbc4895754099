"""What an app gets of a release: the files that it ships, what it must know of them, and prompts to test with."""

from typing import Any

from pteline.records import Record, Stored


class GoldenPrompt(Record):
    messages: list[dict[str, Any]] | None  # None for plain text
    tools: list[dict[str, Any]] | None
    text: str
    ids: list[int]
    num_bos: int
    expected: str | None  # the file's greedy answer; None in a release that recorded none
    expected_ids: list[int] | None
    is_whole: bool  # it ended at a stop token, and was not cut


class Golden(Stored):
    date: str  # that a template which prints one was given
    prompts: list[GoldenPrompt]


class AppRelease(Stored):
    name: str
    target: str
    version: int
    identity: str
    backend: str
    runner: str
    executorch: str
    tools: dict[str, str]  # the versions of a backend's SDK
    runner_flags: dict[str, str]
    temperature_scale: float
    max_seq_len: int
    prefill_ar_len: int
    stop_ids: list[int]
    stop_tokens: list[str]
    files: dict[str, str]
