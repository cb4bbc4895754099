"""Conversations of every shape that a chat template may treat in its own way."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import Any, NamedTuple

from pteline.checkpoint.chat import Conversation, Placeholder, Tools, mark_of

# Some templates write any role's name as it is given.
_RARE_ROLES = ("tool", "ipython", "function", "observation", "developer")


class SampleChat(NamedTuple):
    messages: Conversation
    ask_reply: bool = True
    tools: Tools = None

    @property
    def roles(self) -> list[str]:
        return [message["role"] for message in self.messages]


def sample_chats(texts: Sequence[str], placeholder: Placeholder | None) -> list[SampleChat]:
    """Return conversations whose turns say these texts. The first is one question, and the second adds its answer."""
    said, mark = cycle(texts), mark_of(placeholder.medium) if placeholder else ""

    def turns(roles: Iterable[str]) -> Conversation:
        return [{"role": role, "content": next(said)} for role in roles]

    name, parameters = "weather", {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
    tool = {"type": "function", "function": {"name": name, "description": next(said), "parameters": parameters}}
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"city": next(said)}}}
    calling: dict[str, Any] = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "name": name, "tool_call_id": call["id"], "content": next(said)}
    return [
        SampleChat([{"role": "user", "content": mark + next(said)}]),
        SampleChat(turns(["user", "assistant"]), ask_reply=False),
        SampleChat(turns(["user", "assistant", "user"])),
        SampleChat(turns(["system", "user", "assistant", "user"])),
        SampleChat([*turns(["user"]), calling, result, *turns(["assistant", "user"])], tools=[tool]),
        *(SampleChat(turns(["user", "assistant", role])) for role in _RARE_ROLES),
    ]
