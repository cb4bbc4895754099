"""Calibration text in the files that people have."""

import csv
import gzip
import io
import json

import pyarrow
import pytest
from pyarrow import ipc, parquet

from pteline.data.formats import read_samples
from pteline.data.locations import absolute_location
from pteline.data.samples import text_source
from pteline.errors import InputError

QUESTION, ANSWER = 'Wie geht\'s, "du"?\n\nKurz; bitte.', "Très bien.\u2028Merci."
CHAT = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
ROWS = {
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
}
SAVED = [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), lambda text: text.encode("utf-16")]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return text_source([str(tmp_path / name)], "calibration")


@pytest.mark.parametrize("name", FILES)
def test_every_form_of_row_reads_the_same_in_every_file_however_it_was_saved(name, tmp_path):
    for form, (row, sample) in ROWS.items():
        content = FILES[name]([row, row])
        for saved in [content] if isinstance(content, bytes) else [save(content) for save in SAVED]:
            assert read(tmp_path, name, saved).samples == [sample, sample], form


def test_plain_text_reads_the_same_however_it_was_saved(tmp_path):
    assert [read(tmp_path, "notes", save(f"\n{QUESTION}\n")).samples for save in SAVED] == [[QUESTION]] * 3


def test_a_folder_or_a_glob_gives_its_files_in_order_without_what_is_not_data(tmp_path):
    base = tmp_path / "my [data]"
    for name in ("b.txt", "a/z.txt", "c.py", "README.md", ".hidden.txt", "dataset_info.json", ".git/x.txt"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text(name)
    (base / "empty.txt").touch()

    def samples(given):
        return text_source([absolute_location(given, base)], "calibration").samples

    assert samples(".") == ["a/z.txt", "b.txt"] == samples("**/*.txt")
    assert samples("*.py") == ["c.py"]
    with pytest.raises(ValueError, match="no file matches"):
        samples("*.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "a.txt holds no text"),
        ("a.json", "[]", "a.json holds no text"),
        ("a.csv", "text\n\n", "a.csv holds no text"),
        ("a.txt", b"PK\0\0", "a.txt holds binary data"),
        ("a.txt", b"one\ncaf\xe9", "a.txt, line 2: this is not UTF-8"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.parquet", as_parquet([{"text": "a"}])[:-9], "a.parquet is cut short"),
        ("a.parquet", as_parquet([{"body": "a"}]), "no usable text among the columns body"),
        ("a.gz", gzip.compress(b"words " * 99)[:-9], "a.gz is cut short"),
        ("a.csv", "body\nhello\n", "a.csv has no header row with a known column"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "a.csv, line 3: not a valid row .it has more cells"),
        ("a.csv", 'text\n"never closed\nb\n', "not a valid row"),
        ("a.jsonl", '{"text": "a"}\n\n{broken', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"body": "hi"}', "line 1: no usable text among the keys body"),
        ("a.jsonl", '{"messages": [{"content": "hi"}]}', "line 1: a turn lacks `role`"),
        ("a.json", '[\n{"text": "a"},\n{"text": }]', "a.json, line 3: not valid JSON"),
        ("a.json", '[{"text": "a"},', "a.json is cut short"),
        ("a.json", "[" * 100_000, "nested too deeply"),
    ],
    ids=range(18),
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
    samples = read_samples(io.BufferedReader(file), name, file.size, 1_000_000)
    assert file.served < 10_000_000 and 500_000 < sum(map(len, samples)) < 1_100_000
    last = int(samples[-1].split("Row ")[1][:9])
    assert (last * len(line % 0) > 0.9 * file.size) == is_spread


def test_a_large_parquet_file_is_sampled_from_all_over():
    content = as_parquet([{"text": f"{n:06}" + "x" * 400} for n in range(32_000)], row_group_size=1000)
    samples = read_samples(io.BytesIO(content), "a.parquet", len(content), 100_000)
    assert 200 < len(samples) < 300 and int(samples[-1][:6]) >= 30_000


@pytest.mark.parametrize(
    ("name", "head"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b"text\n")]
)
def test_an_endless_row_is_refused_without_being_read(name, head):
    file = Endless(head, b"%0999d")
    with pytest.raises(InputError, match="longer than the limit of 8,000,000 characters"):
        read_samples(io.BufferedReader(file), name, file.size, 1_000_000)
    assert file.served < 10_000_000


def test_a_long_conversation_is_cut_and_half_a_character_is_replaced(tmp_path):
    turns = [{"role": "user", "content": "\ud83d" + "a" * 50_000}] * 3
    (chat,) = read(tmp_path, "a.jsonl", json.dumps({"messages": turns})).samples
    assert len(chat) == 2 and sum(len(turn["content"]) for turn in chat) <= 65_536 and chat[0]["content"][0] == "?"
