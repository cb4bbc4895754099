"""Calibration text in the files that people have."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
from collections import Counter

import pyarrow
import pytest
from pyarrow import ipc, parquet

from pteline.data.formats import read_samples
from pteline.data.locations import absolute_location
from pteline.data.samples import read_data
from pteline.data.sampling import FileReading
from pteline.errors import InputError

QUESTION, ANSWER = 'Wie geht\'s, "du"?\n\nKurz; bitte.', "Très bien.\u2028Merci."
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
EARLIER = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
ROWS = {
    **{
        f"{asks} and {answers}": ({answers: ANSWER, asks: QUESTION}, CHAT)
        for asks, answers in [("prompt", "reply"), ("question", "solution"), ("input", "output"), ("query", "response")]
    },
    "alpaca with no instruction": ({"instruction": "", "input": QUESTION, "output": ANSWER}, CHAT),
    "alpaca with history": ({"instruction": QUESTION, "output": ANSWER, "history": [["Hello", "Hi"]]}, EARLIER + CHAT),
    "preference": ({"prompt": QUESTION, "chosen": CHAT, "rejected": CHAT[:1]}, CHAT),
    "preference with no prompt": ({"chosen": CHAT, "rejected": CHAT[:1]}, CHAT),
    "preference as text": ({"prompt": QUESTION, "chosen": f"{QUESTION} {ANSWER}"}, CHAT),
    "indented": ({"text": "    return 1", "id": 7}, "    return 1"),
    "text": ({"text": QUESTION, "id": 7}, QUESTION),
    "messages": ({"messages": CHAT}, CHAT),
    "parts": (
        {"messages": [{"role": t["role"], "content": [{"type": "text", "text": t["content"]}]} for t in CHAT]},
        CHAT,
    ),
    "prompt": ({"Prompt": QUESTION, "Completion": ANSWER}, CHAT),
    "alpaca": (dict(zip(("instruction", "input"), QUESTION.split("\n\n"), strict=True), output=ANSWER), CHAT),
    "alpaca with no input": ({"instruction": QUESTION, "input": "", "output": ANSWER, "text": "### Instruction"}, CHAT),
    "sharegpt": (
        {"system": "Hi", "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}]},
        [{"role": "system", "content": "Hi"}, *CHAT],
    ),
}


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, delimiter=","):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows([json.dumps(cell) if isinstance(cell, list) else cell for cell in row.values()] for row in rows)
    return text.getvalue()


def as_parquet(rows, **options):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), **options)
    return file.getvalue()


def as_arrow(rows):
    table = pyarrow.Table.from_pylist(rows)
    with ipc.new_stream(file := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return file.getvalue()


FILES = {
    "a.jsonl": as_lines,
    "blank rows.JSONL": lambda rows: "\n" + as_lines(rows).replace("}\n", "}\n\n  \n{}\n"),
    "lines.json": as_lines,
    "list.json": lambda rows: json.dumps(rows, indent=2),
    "one line.jsonl": json.dumps,
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=1),
    "a.csv": as_csv,
    "excel.csv": lambda rows: "sep=;\nMy prompts\n\n" + as_csv(rows, ";") + ";" * (len(rows[0]) - 1) + "\n\n",
    "a.tsv": lambda rows: as_csv(rows, "\t"),
    "a.parquet": as_parquet,
    "a.arrow": as_arrow,
    "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "a.jsonl.txt": as_lines,
    "unpacked.jsonl.gz": as_lines,
    "train.gz": lambda rows: gzip.compress(as_lines(rows).encode()),
    "train.bz2": lambda rows: bz2.compress(json.dumps(rows).encode()),
    "a.csv.xz": lambda rows: lzma.compress(as_csv(rows).encode("utf-16")),
    "a.jsonl.zst": lambda rows: pyarrow.compress(as_lines(rows).encode(), "zstd", asbytes=True),
    "wrapped in a line.json": lambda rows: json.dumps({"data": rows}),
    "copied.csv": lambda rows: f"```csv\n{as_csv(rows)}```\n",
    "copied.jsonl": lambda rows: f"```json\n{as_lines(rows)}```",
    "joined.csv": lambda rows: as_csv(rows[:1]) + as_csv(rows[1:]),
}
SAVED = [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")]


def data_in(tmp_path, name, content, columns=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_data([str(tmp_path / name)], "calibration", columns)


def read(*arguments, **options):
    return [getattr(sample, "messages", sample) for sample in data_in(*arguments, **options).text.samples]


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_row_reads_the_same_in_every_file_however_it_was_saved(name, tmp_path):
    for form, (row, sample) in ROWS.items():
        content = FILES[name]([row, row])
        for saved in [content] if isinstance(content, bytes) else [save(content) for save in SAVED]:
            assert read(tmp_path, name, saved) == [sample, sample], form


def test_plain_text_reads_the_same_however_it_was_saved(tmp_path):
    assert [read(tmp_path, "notes", save(f"\n{QUESTION}\n")) for save in SAVED] == [[QUESTION]] * 3


TYPED = ["It costs 1,000 euros", "    indented", '"Hello," she said', '"Never closed', 'It is 5" long', "a;b|c"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "\n".join(["text", *TYPED, '"Quoted, ""well""\nand long"']), [*TYPED, 'Quoted, "well"\nand long']),
        ("a.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in [*TYPED, '"All"']), [*TYPED, '"All"']),
        ("a.csv", 'id, text\n1, "a, b"\n', ["a, b"]),
        ("a.csv", "text\r\nCafé “Müller” costs 5 €\r\n".encode("cp1252"), ["Café “Müller” costs 5 €"]),
        ("a.txt", "bĠc “→|", ["bĠc “→|"]),  # Windows-1252 would read it as tidier text
        ("Excel.txt", "prompt\treply\nHello\tHi\n".encode("utf-16"), [EARLIER]),
        ("a.jsonl", '{"instruction": "Hello", "input": NaN, "output": "Hi"}\n{"text": NaN}', [EARLIER]),
        ("a.json", json.dumps([{"prompt": "Hello", "input": float("nan"), "reply": "Hi"}] * 9000), [EARLIER] * 9000),
        ("a.json", json.dumps([{"text": '{"a": NaN}'}]), ['{"a": NaN}']),
    ],
    ids=range(9),
)
def test_text_is_read_as_it_was_typed(name, content, expected, tmp_path):
    assert read(tmp_path, name, content) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "a.csv", "a.parquet"])
@pytest.mark.parametrize("asks", ["prompt", "ask"])
def test_an_answer_under_another_name_is_never_dropped_and_the_suggested_key_reads_it(name, asks, tmp_path):
    content = FILES[name]([{"id": "1", asks: QUESTION, "Gold": ANSWER}])
    with pytest.raises(InputError, match="columns: ") as raised:
        read(tmp_path, name, content)
    suggested = json.loads(str(raised.value).partition("`columns: ")[2].partition("`")[0])
    assert read(tmp_path, name, content, columns=suggested) == [CHAT]
    alone = data_in(tmp_path, name, content, {"prompt": asks})
    assert alone.text.samples[0].messages == CHAT[:1] and "`gold`" in alone.skipped[0]


def test_a_folder_or_a_glob_gives_its_files_in_order_and_lists_the_rest(tmp_path):
    base, read = tmp_path / "my [data]", ["a/z.txt", "b.txt", "license_questions.txt", "licensed/a.txt"]
    others = ["c.py", "README.md", "LICENSE-MIT.txt", ".hidden.txt", "dataset_info.json", "metadata.json"]
    for name in (*read, *others, ".git/x.txt", "../elsewhere/e.txt"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(name)
    (base / "empty.txt").touch()
    (base / "stats.json").write_text('{"rows": 4}')
    for name, place in (("linked", "../elsewhere"), ("loop", "."), ("broken.txt", "gone")):
        (base / name).symlink_to(place)

    def data(given):
        return read_data([absolute_location(given, base)], "calibration")

    assert data(".").text.samples == [*read, "../elsewhere/e.txt"]
    skipped = {line.removeprefix(f"{base}/").partition(":")[0] for line in data(".").skipped}
    assert skipped == {*others, ".git", "stats.json", "loop", "broken.txt"}
    assert data("*.py").text.samples == ["c.py"]
    with pytest.raises(ValueError, match="no file matches"):
        data("*.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt holds no text"),
        ("a.json", "[]", "a.json holds no text"),
        ("a.csv", "text\n\n", "a.csv holds no text"),
        ("a.txt", b"PK\0\0", "a.txt has NUL characters"),
        ("a.txt", "Привет, это простой текст".encode("cp1251"), "save it as UTF-8"),
        ("a.txt", "Le café est bon. ".encode() + b"Caf\xe9", "save it as UTF-8"),
        ("a.txt", b"words " * 700_000 + b"caf\xe9", "changes its encoding"),
        ("a.zst", pyarrow.compress(b"words " * 99, "zstd", asbytes=True)[:-5], "a.zst is cut short"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.parquet", as_parquet([{"text": "a"}])[:-9], "a.parquet is cut short"),
        ("a.parquet", as_parquet([{"body": "a"}]), "no usable text among the columns body"),
        ("a.gz", gzip.compress(b"words " * 99)[:-9], "a.gz is cut short"),
        ("a.csv", "body\nhello\n", "a.csv has no header row with a known column"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "a.csv, line 3: not a valid row .it has more cells"),
        ("a.csv", 'id,text\n1,"never closed\nb\n', "line 2: not a valid row"),
        ("a.jsonl", '{"text": "a"}\n\n{broken', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"body": "hi"}', "line 1: no usable text among the keys body"),
        ("a.jsonl", '{"messages": [{"content": "hi"}]}', "line 1: a turn lacks `role`"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', "a.json, line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},', "a.json is cut short"),
        ("a.jsonl", '{"text": ' + "[" * 100_000 + "}", "nested too deeply"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=range(22),
)
def test_unusable_data_is_refused_with_its_place(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


class Endless(io.RawIOBase):
    """A file of 10 GB that takes no disk. `line` has room for its own number."""

    size = 10**10

    def __init__(self, head, line):
        self.head, self.line, self.position, self.served = head, line, 0, 0

    def readable(self):
        return True

    def seekable(self):
        return True

    def seek(self, position, whence=0):
        self.position = position + (self.position if whence else 0)
        return self.position

    def readinto(self, buffer):
        first, skipped = divmod(max(self.position - len(self.head), 0), length := len(self.line % 0))
        lines = b"".join(self.line % number for number in range(first, first + len(buffer) // length + 2))
        buffer[:] = (self.head[self.position :] + lines[skipped:])[: len(buffer)]
        self.position, self.served = self.position + len(buffer), self.served + len(buffer)
        return len(buffer)


@pytest.mark.parametrize(
    ("name", "head", "line", "is_spread"),
    [
        ("a.txt", b"", b"Row %09d of many. ", True),
        ("a.jsonl", b"", b'{"text": "Row %09d of many."}\n', True),
        ("a.json", b"[", b'{"text": "Row %09d of many."},', False),
        ("a.csv", b"text\n", b'"Row %09d of many."\n', False),
    ],
)
def test_a_corpus_of_10_gb_is_sampled_and_not_loaded(name, head, line, is_spread):
    file = Endless(head, line)
    samples = read_samples(io.BufferedReader(file), file.size, reading := FileReading(name, 1_000_000, 2_000_000))
    assert file.served < 10_000_000 and 250_000 < sum(map(len, samples)) < 1_100_000
    last = int(samples[-1].split("Row ")[-2 if name == "a.txt" else -1][:9])
    assert (last * len(line % 0) > 0.9 * file.size) == is_spread
    assert any(("stretches" if is_spread else "all after its first 2 MB") in line for line in reading.skipped)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "wrapped in a line.json", "a.csv", "a.parquet", "groups.parquet", "a.arrow", "train.gz"]
)
def test_a_large_file_is_sampled_evenly_and_no_row_twice(name, tmp_path):
    rows = [{"text": f"{n:05}" + "你好" * 50} for n in range(20_000)]
    content = as_parquet(rows, row_group_size=500) if name == "groups.parquet" else FILES[name](rows)
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    reading = FileReading(str(path), 200_000, 300_000 if name == "groups.parquet" else 20_000_000)
    with path.open("rb") as file:
        numbers = [int(sample[:5]) for sample in read_samples(file, path.stat().st_size, reading)]
    quarters = Counter(number // 5000 for number in numbers)
    assert numbers == sorted(set(numbers)) and 900 < len(numbers) < 1700
    assert len(quarters) == 4 and max(quarters.values()) < 1.3 * min(quarters.values())
    assert "all but" in next(iter(reading.skipped))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_one_large_arrow_batch_is_not_held_in_memory(tmp_path):
    table = pyarrow.table({"text": pyarrow.repeat("word " * 200, 200_000)})
    with ipc.new_stream(str(tmp_path / "a.arrow"), table.schema) as writer:
        writer.write(table)
    script = """
import re, sys, pyarrow.ipc
from pteline.data.formats import read_samples, FileReading
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
before = peak()
read_samples(open(sys.argv[1], "rb"), 1, FileReading(sys.argv[1], 1_000_000, 1_000_000))
print(peak() - before)
"""
    assert (
        int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.arrow"])) < 100_000
    )  # kB, of 200,000


@pytest.mark.parametrize(
    ("name", "head"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b"text\n")]
)
def test_an_endless_row_is_refused_without_being_read(name, head):
    file = Endless(head, b"%0999d")
    with pytest.raises(InputError, match="longer than the limit of 8,000,000 characters"):
        read_samples(io.BufferedReader(file), file.size, FileReading(name, 1_000_000, 2_000_000))
    assert file.served < 20_000_000


def test_a_long_conversation_is_cut_and_half_a_character_is_replaced(tmp_path):
    turns = [{"role": "user", "content": "\ud83d" + "a" * 50_000}] * 3
    (chat,) = read(tmp_path, "a.jsonl", json.dumps({"messages": turns}))
    assert len(chat) == 2 and sum(len(turn["content"]) for turn in chat) <= 65_536 and chat[0]["content"][0] == "?"
