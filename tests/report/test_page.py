"""The report as Chromium shows it, and results as a notebook does."""

import shutil

import networkx as nx
import pytest
from playwright.sync_api import sync_playwright

import eigengossip as eg

NAMES = ["<b>&amp;", "</svg><script>", "$x_1$", "東京", '"><img src=x onerror=alert(1)>' + "w" * 80]


@pytest.fixture(scope="module")
def plan():
    graph = nx.complete_graph(NAMES)
    nx.set_edge_attributes(graph, {e: 5.0 + 7 * k for k, e in enumerate(graph.edges)}, "latency")
    return eg.plan(
        eg.topology(graph, name="<i>lab</i>"), eg.logistic(), rounds=30, seeds=2, local_steps=(1, 4)
    )


@pytest.fixture(scope="module")
def page(plan, tmp_path_factory):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    eg.save_plan(plan, folder := tmp_path_factory.mktemp("plan"))
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.events = []
        for event in "request", "console", "dialog":
            page.on(event, lambda _, event=event: page.events.append(event))
        page.goto((folder / "report.html").as_uri())
        yield page


def test_the_page_loads_nothing_and_holds_everything(page, plan):
    assert page.events == ["request"]
    assert page.inner_text("h1") == f"Recommended: {plan.recommended}"
    assert page.locator("#candidates tbody tr").count() == len(plan.candidates)
    assert page.locator("figure > svg").count() == 5
    assert f"lr = {plan.best.step_size:g}\n" in page.inner_text("#script")


def test_names_stay_text(page):
    assert page.locator("#commands bdi").all_inner_texts()[1:] == NAMES
    assert set(NAMES[:4]) <= set(page.locator("#network text").all_text_contents())
    assert page.title() == "Training plan for <i>lab</i>"
    assert page.locator("script, img, i").count() == 0


@pytest.mark.parametrize(("media", "width"), [("screen", 320), ("screen", 1200), ("print", 680)])
def test_nothing_runs_off_the_side(page, media, width):
    page.emulate_media(media=media)
    page.set_viewport_size({"width": width, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert all(svg.bounding_box()["width"] > 200 for svg in page.locator("figure > svg").all())


@pytest.mark.parametrize(
    "make",
    [
        eg.analyze,
        eg.bounds,
        eg.design.weights,
        lambda gossip: eg.forecast(gossip, eg.quadratic(), step_size=0.1),
        lambda gossip: eg.simulate(gossip, eg.quadratic(), step_size=0.1, rounds=5),
    ],
)
def test_a_result_is_a_table_in_a_notebook(make):
    html = make(eg.topology("line:4", name="<i>lab</i>"))._repr_html_()
    assert "<table>" in html
    assert "<i>" not in html


def test_a_plan_and_a_figure_show_themselves(plan):
    assert plan._repr_html_().count("<tr>") == 1 + len(plan.candidates)
    assert eg.plot_spectrum("ring:8")._repr_png_().startswith(b"\x89PNG")
