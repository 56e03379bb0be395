from html.parser import HTMLParser

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distrec
from distrec.report.charts import round_ticks
from distrec.report.findings import Findings

HOSTILE = '"><script>alert(1)</script><img src=//x onerror=1>{{7*7}}'


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_it_shows_the_run_and_users_text_stays_text(config, tmp_path):
    items = pd.read_csv(config["data"]["items"]["path"]).rename(columns={"genres": HOSTILE})
    table = {
        "path": items.assign(name=HOSTILE + items["item"]),
        "id": "item",
        "title": "name",
        "multi": {HOSTILE: "|"},
    }
    config = config | {"data": config["data"] | {"items": table}, "output": tmp_path / "<b>&"}
    run = distrec.train(config, "model.name=fm", quiet=True)
    page = Page(run.path)
    assert not page.tags & {"script", "img", "b"}
    assert ("svg" in page.tags, page.links) == (True, [])
    first = run.recommend([1], k=1)["item"][0].as_py()
    for text in (
        HOSTILE + first,
        f"{HOSTILE} (item)",
        "<b>&",
        f"{run.metrics['test']['rmse']:.4f}",
        "6,000",
        "Validating",
    ):
        assert text in page.text


def test_the_baselines(config, own_rows):
    run = distrec.train(config, "task=ranking", "model.name=popular", quiet=True)
    assert Findings.load(run.path).baseline == run.metrics["test"]
    run = distrec.train(
        own_rows("user,item,rating\n1,a,1\n1,b,3\n1,c,5\n", "rating"),
        "data.split={method: last, validation: 0}",
        quiet=True,
    )
    assert Findings.load(run.path).baseline["rmse"] == pytest.approx(3)


@given(st.floats(-1e6, 1e6), st.floats(0, 1e6))
def test_ticks_reach_around_the_values(low, span):
    ticks, slack = round_ticks(low, low + span), 1e-9 * (1 + abs(low) + span)
    assert 2 <= len(ticks) <= 9
    assert ticks[0] - slack <= low <= low + span <= ticks[-1] + slack
