"""A long step says how far it is, and how long it has left."""

from types import SimpleNamespace

from rich.progress import Progress

from pteline.cli.pace import Pace
from pteline.cli.terminal import Bars


def test_the_time_left_ignores_work_that_was_resumed():
    pace = Pace(iter([100, 102, 160, 385, 400]).__next__)
    said = [pace.describe(fraction) for fraction in (0.5, 0.51, 0.6, 0.975, 1)]
    assert said == ["50%", "51%", "60%, about 4 min left", "98%, about 15 s left", "100%"]


def test_a_second_pass_over_the_layers_has_a_pace_of_its_own():
    pace = Pace(iter([0, 3000, 3010, 3070]).__next__)
    said = [pace.describe(fraction) for fraction in (0.04, 1, 0.1, 0.3)]
    assert said == ["4%", "100%", "10%", "30%, about 4 min left"]


def test_a_log_gets_a_line_a_minute(monkeypatch):
    now, lines = [0], []
    monkeypatch.setattr("pteline.cli.terminal.time", SimpleNamespace(monotonic=lambda: now[0]))
    bars = Bars(Progress(), lines.append)
    for tenths in range(1, 9):
        bars.show("quantize cpu", tenths / 10)
        now[0] += 25
    assert [line.partition(",")[0] for line in lines] == ["quantize cpu: 40%", "quantize cpu: 70%"]
