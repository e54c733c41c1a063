import json
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from sample_kernels import run_copy, run_matmul
from trace_checks import op_slices, read_trace

import tapein
import tapein.language as tl
from tapein.reports.views import report

pytest.importorskip("plotly")
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
MARKUP = '</script><b id="injected">"&amp;'
SECTIONS = [
    "Roofline",
    "Timeline",
    "Waits by cause",
    "Source",
    "Critical path",
    "NoC",
    "HBM channels",
    "TCM use",
]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.tags:
            self.texts.append((self.tags[-1][0], self.tags[-1][1].get("class"), data))

    def within(self, name, kind=None):
        return [text for tag, found, text in self.texts if tag == name and kind in (None, found)]

    def figures(self):
        return [json.loads(text) for text in self.within("script", "figure")]


def reported(result, tmp_path, **options):
    result.write_report(tmp_path / "r.html", **options)
    return Page((tmp_path / "r.html").read_text("utf-8"))


@tapein.jit
def marked_up(x, y):
    tl.store(y + tl.arange(0, 64), 2 * tl.load(x + tl.arange(0, 64)))  # </script><b id="injected">


@pytest.fixture(scope="module")
def result():
    dev = tapein.Device(verify_data=True, overrides={"name": MARKUP})
    run_matmul(dev, 256, 256, 1024, (32, 32, 32))
    x, y = dev.random((64,), name=MARKUP), dev.empty((64,), name=MARKUP + "y")
    marked_up[(1,)](x, y)
    dev.expect(y, x.data)
    dev.engine.op_log.launches[-1].kernel.name = MARKUP
    return dev.result()


def test_the_verdict_comes_first_and_every_section_follows(result, tmp_path):
    page = reported(result, tmp_path)
    assert page.within("h1") == [str(result).partition("\n")[0]]
    assert page.within("h2") == [*SECTIONS, "Findings", "Verification"]
    assert "FAILED for 1 of" in page.within("p", "bad")[0]
    assert any("tl.dot(" in line for line in page.within("code"))
    assert not [x for _, found in page.tags for x in (found.get("src"), found.get("href")) if x and "//" in x]


def test_a_listing_ends_with_its_kernel(result, tmp_path):
    assert not [line for line in reported(result, tmp_path).within("code") if line.startswith("@pytest")]


def test_the_charts_hold_the_results_figures(result, tmp_path):
    from plotly.graph_objects import Figure

    figures = reported(result, tmp_path).figures()
    for figure in figures:
        Figure(figure, skip_invalid=False)
    matmul = result.launches[0].statistics
    moved = matmul.counts["hbm_read_bytes"] + matmul.counts["hbm_write_bytes"]
    points = figures[0]["data"][-1]
    assert points["x"][0] == pytest.approx(2 * 256 * 256 * 1024 / moved)
    assert points["y"][0] == pytest.approx(2 * 256 * 256 * 1024 / matmul.time_ns / 1000)
    assert [sum(bars) for bars in zip(*(x["x"] for x in figures[1]["data"]))] == pytest.approx([100] * 4)
    noc, hbm = (x["data"][0]["z"] for x in figures if x["data"][0].get("type") == "heatmap")
    for part, cells in (("noc", noc), ("hbm", hbm)):
        busiest = max(x or 0 for row in cells for x in row)
        assert busiest == pytest.approx(100 * result.statistics.utilization[part], abs=0.1)


def test_names_and_source_stay_text(result, tmp_path):
    page = reported(result, tmp_path)
    assert not any("injected" in str(found) for _, found in page.tags)
    assert any(line.endswith('# </script><b id="injected">') for line in page.within("code"))
    assert "<b" not in json.dumps(json.loads(page.within("script", "overview")[0]))
    result.write_trace(tmp_path / "t.json")
    assert f"load {MARKUP}" in {x["name"] for x in op_slices(read_trace(tmp_path / "t.json"))}


def test_single_ops_give_way_to_the_size_limit(result, tmp_path, monkeypatch):
    reported(result, tmp_path)
    limit = (tmp_path / "r.html").stat().st_size - 50_000
    monkeypatch.setattr(report, "MAX_BYTES", limit)
    page = reported(result, tmp_path)
    assert (tmp_path / "r.html").stat().st_size < limit + 1000
    assert any("The page holds" in text for text in page.within("p"))


def test_thousands_of_launches_stay_small(tmp_path):
    dev = tapein.Device(sanitize=False)
    dev.reuse_launches()
    x = dev.random((64,))
    for _ in range(2100):
        marked_up[(1,)](x, x)
    overview = json.loads(reported(dev.result(), tmp_path).within("script", "overview")[0])
    strip = overview["launches"]
    assert len(strip["names"]) <= 2000 and sum(strip["length"]) == pytest.approx(
        overview["bin"] * overview["bins"]
    )
    assert (tmp_path / "r.html").stat().st_size < 6e6


@pytest.mark.parametrize(
    "overrides",
    [
        {"pe.count": 1},
        {"noc.topology": "crossbar"},
        {"noc.topology": "torus"},
        {"noc.topology": "ring"},
        {"pe.count": 7},
    ],
)
def test_every_network_has_a_map(tmp_path, overrides):
    dev = tapein.Device(overrides=overrides)
    run_copy(dev, 50_000, 1024)
    result = dev.result()
    maps = [
        x["data"][0]["z"]
        for x in reported(result, tmp_path).figures()
        if x["data"][0].get("type") == "heatmap"
    ]
    busiest = max(x or 0 for row in maps[0] for x in row) if len(maps) > 1 else 0
    assert busiest == pytest.approx(100 * result.statistics.utilization["noc"], abs=0.1)


def test_links_between_chips_have_a_map(tmp_path):
    assert "Links between chips" in reported(
        tapein.run("allreduce", devices=4, nbytes=4096), tmp_path
    ).within("h3")


def test_a_run_with_no_launch_reports_its_finding(tmp_path):
    page = reported(tapein.Device().result(), tmp_path)
    assert page.within("h2") == ["Findings", "Verification"] and "no_launch" in page.within("td")


ZOOM = """<script>drawn.then(async () => {
  const before = timeline.dataset.opsShown, end = timeline.layout.xaxis.range[1];
  await Plotly.relayout(timeline, { "xaxis.range": [0.4 * end, 0.45 * end] });
  setTimeout(() => document.title = JSON.stringify({
    before: +before, after: +timeline.dataset.opsShown, bars: timeline.querySelectorAll(".barlayer .point").length,
    drawn: document.querySelectorAll(".js-plotly-plot").length, injected: document.querySelectorAll("#injected").length,
    fetched: performance.getEntriesByType("resource").length,
    named: [...document.querySelectorAll("svg text")].some((x) => x.textContent.includes('<b id="injected">"&amp;')),
  }).replaceAll('"', "'"), 500);
})</script></body>"""


@pytest.mark.slow
@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_a_browser_draws_every_chart_and_zooms_to_single_ops(result, tmp_path):
    charts = len(reported(result, tmp_path).figures())
    file = tmp_path / "r.html"
    file.write_text(ZOOM.join(file.read_text("utf-8").rsplit("</body>", 1)), "utf-8")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --enable-logging=stderr"
    command = [
        BROWSER,
        *flags.split(),
        f"--user-data-dir={tmp_path / 'browser'}",
        "--virtual-time-budget=20000",
    ]
    done = subprocess.run(
        [*command, "--dump-dom", file.as_uri()], capture_output=True, encoding="utf-8", timeout=120
    )
    assert "CONSOLE" not in done.stderr
    seen = json.loads(re.search("<title>(.*?)</title>", done.stdout)[1].replace("'", '"'))
    assert seen["before"] == 0 < seen["after"] <= seen["bars"]
    assert (seen["drawn"], seen["injected"], seen["fetched"], seen["named"]) == (charts + 1, 0, 0, True)
