import json
import sqlite3
from contextlib import closing
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from pteline.evaluation.figures import FIGURES_FILE, EarlierRelease, Figures
from pteline.evaluation.gates import VERDICT_FILE, Verdict, judge
from pteline.evaluation.measurements import Answer
from pteline.evaluation.report import write_reports

HOSTILE = "<script>alert(1)</script> <b>a</b> | *b* _c_ [d](e) ![f](g) `h` &amp; {{ 1 + 1 }}"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self.texts = set(), [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.images += [dict(attributes)["src"]] if tag == "img" else []

    def handle_data(self, data):
        self.texts.append(" ".join(data.split()))


def test_model_output_and_users_text_stay_text_in_both_reports(published, tmp_path):
    folder = published.artifact("validate cpu gates").folder
    verdict, figures = Verdict.read(folder / VERDICT_FILE), Figures.read(folder / FIGURES_FILE)
    answers = [Answer(prompt="p", text=f"{HOSTILE}\n```\n# heading", float_text=HOSTILE)]
    verdict = judge(verdict.measurements.model_copy(update={"answers": answers}), verdict.gates)
    quality = verdict.measurements.quality
    earlier = EarlierRelease(version=1, size_bytes=9, quality=quality, changes=[HOSTILE], is_comparable=True)
    write_reports(tmp_path, HOSTILE, verdict, figures.model_copy(update={"earlier": earlier}), {}, {"adapter": HOSTILE})
    markdown = MarkdownIt("commonmark").enable("table")
    markdown.validateLink = lambda address: True
    for html in ((tmp_path / "report.html").read_text(), markdown.render((tmp_path / "report.md").read_text())):
        page = Page(html)
        assert not page.tags & {"script", "b", "em", "a"}
        assert html.count("<h1") == 1 and sum(HOSTILE in text for text in page.texts) >= 4
        assert len(page.images) == 3 and all(image.startswith("data:image/svg+xml") for image in page.images)


def test_the_float_answers_are_transformers_own(published):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(published.folder / "checkpoint")
    stored = json.loads((published.artifact("calibrate reference").folder / "answers.json").read_text())["answers"]
    assert len({len(answer["question"]["tokens"]) for answer in stored.values()}) == 3
    for answer in stored.values():
        prompt = model.lm_head.weight.new_tensor([answer["question"]["tokens"]]).long()
        expected = model.generate(prompt, max_new_tokens=40, do_sample=False)[0, prompt.shape[1] :].tolist()
        assert answer["tokens"] == [token for token in expected if token != 1]


def test_prefect_shows_the_report(published):
    with closing(sqlite3.connect(published.workspace / "prefect" / "server" / "prefect.db")) as database:
        ((key, kind, data),) = database.execute("select key, type, data from artifact where key like '%report'")
    assert (key, kind) == ("tiny-cpu-report", "markdown")
    assert json.loads(data) == (published.artifact("validate cpu gates").folder / "report.md").read_text()
