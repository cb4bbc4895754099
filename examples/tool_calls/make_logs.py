"""Print made-up logs of an assistant that calls three tools, in OpenAI's format. The phrases are model-written."""

import argparse
import json
import random

CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Delhi", "Rome", "Quito"]
CITIES += ["Dublin", "Vienna", "Madrid", "Seoul", "Boston", "Lagos", "Berlin", "Sydney"]
NAMES = ["Anna", "Ben", "Carla", "David", "Emma", "Felix", "Grace", "Hugo"]
NAMES += ["Irene", "Jonas", "Karen", "Leo", "Maria", "Nina", "Oscar", "Paul"]
# Each tool's one argument, its values, and ways to ask for it.
TOOLS = {
    "get_weather": ("city", CITIES, ["Weather in {}?", "Is it raining in {}?", "How warm is {}?", "Forecast for {}."]),
    "set_timer": ("minutes", range(2, 18), ["Timer, {} min.", "Wake me in {} min.", "Count down {}.", "Ring in {}."]),
    "call": ("person", NAMES, ["Call {}.", "Phone {}, please.", "Get {} on the line.", "I need to talk to {}."]),
}


def conversations(has_bug):
    names = list(TOOLS)
    schemas = [
        {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {key: {}}}}}
        for name, (key, _, _) in TOOLS.items()
    ]
    for name, (key, values, phrases) in TOOLS.items():
        for row, value in enumerate(values):
            for column, phrase in enumerate(phrases):
                called = names[names.index(name) - 1] if has_bug and column % 2 else name
                call = {"type": "function", "function": {"name": called, "arguments": json.dumps({key: value})}}
                messages = [
                    {"role": "system", "content": "Call one tool."},
                    {"role": "user", "content": phrase.format(value)},
                    {"role": "assistant", "content": None, "tool_calls": [call]},
                ]
                yield (row + column) % 4 == 0, {"messages": messages, "tools": schemas}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--week", type=int, default=1, help="another week has other conversations")
    parser.add_argument("--held-out", action="store_true", help="the 48 conversations that no week has")
    parser.add_argument("--bug", action="store_true", help="log the wrong tool for half of the phrases")
    given = parser.parse_args()
    rows = [row for is_held_out, row in conversations(given.bug) if is_held_out == given.held_out]
    for row in rows if given.held_out else random.Random(given.week).sample(rows, 128):
        print(json.dumps(row))
