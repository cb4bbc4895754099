import pytest

from pteline.data.rows import Chat
from pteline.data.samples import text_source
from pteline.errors import InputError
from pteline.evaluation.gates import VERDICT_FILE, Verdict
from pteline.model.reader import read_checkpoint
from pteline.quant.windows import token_windows
from tiny import save_tiny

CHAT = [{"role": "user", "content": "Wie geht's?"}, {"role": "assistant", "content": "Très bien.\u2028Merci."}]


def test_chat_goes_through_the_models_template(checkpoint):
    tokenizer = read_checkpoint(checkpoint).tokenizer()
    (window,) = token_windows([Chat(messages=CHAT)], tokenizer, 512, 1024)
    assert window == tokenizer.encode("<s>user\nWie geht's?</s>\n<s>assistant\nTrès bien.\u2028Merci.</s>\n")


def test_windows_are_spread_over_a_long_text_and_start_with_bos(tmp_path):
    tokenizer = read_checkpoint(save_tiny(tmp_path, adds_bos=True)).tokenizer()
    windows = token_windows(["early " * 40_000 + "late " * 40_000], tokenizer, 64, 1024)
    assert [(window[0], len(window)) for window in windows] == [(0, 64)] * 16
    assert "early" in tokenizer.decode(windows[0]) and "late" in tokenizer.decode(windows[-1])


def test_too_little_text_is_refused_before_any_work(project):
    (project.folder / "short.txt").write_text("Hi")
    with pytest.raises(InputError, match=r"short\.txt.*at least 8"):
        project.request("validation.data=short.txt")


def test_the_built_in_texts_share_no_phrase():
    def phrases(purpose):
        samples = text_source([], purpose).samples
        texts = [s if isinstance(s, str) else " ".join(message["content"] for message in s.messages) for s in samples]
        return {tuple(words[i : i + 6]) for words in map(str.split, texts) for i in range(len(words) - 5)}

    assert len(phrases("validation")) > 1000
    assert not phrases("calibration") & phrases("validation")


def test_validating_on_the_calibration_text_is_reported(published):
    assert published.stage("validate")["warnings"] == []
    (published.folder / "text.txt").write_text(" ".join(f"Row {number} holds {number**2}." for number in range(40)))
    same = ("calibration.data=text.txt", "validation={data: text.txt, max_kl: 0.3, max_ppl_ratio: 1.35}")
    report = published.build_here("validate cpu gates", *same)["validate cpu gates"] / "report.html"
    assert "100% of the validation text is in the calibration text" in report.read_text()


def test_validation_tokens_sets_how_much_is_scored_and_text_left_out_is_named(published):
    (published.folder / "long.txt").write_text(" ".join(f"word{number}" for number in range(4000)))

    def request(*keys):
        return published.request(*(f"validation.{key}" for key in keys))

    def warnings(*keys):
        return " ".join((asked := request(*keys)).warnings(asked.targets[0]))

    assert "Only 2048 tokens" in warnings("data=long.txt") and "set validation.tokens" in warnings("data=long.txt")
    assert warnings() == warnings("data=long.txt", "tokens=4096") == ""
    assert "the text has only" in warnings("data=long.txt", "tokens=100000")
    assert request().validation_digest == request("tokens=2048").validation_digest
    assert request().validation_digest != request("tokens=512").validation_digest  # so no margin compares the two
    built = published.build_here("validate cpu gates", "validation.data=long.txt", "validation.tokens=5120")
    score = Verdict.read(built["validate cpu gates"] / VERDICT_FILE).measurements.host
    assert score.tokens == 20 * 31  # the second half of each window, which a context of 64 cuts
