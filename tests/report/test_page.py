import numpy as np
import pytest
from browsing import chromium
from feeds import Games, Sized

import stepfeed as sf

NASTY = '</td><script>alert(1)</script><img src="x" onerror="alert(2)"> $\\frac{a}$ {{ 7 * 7 }}'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def page_file(tmp_path_factory):
    games = sf.Source(Games([9] * 99, finished=True), window=sf.Window(episodes=9, stride=3))
    sources = {NASTY: Sized([7]), "games": games}
    sources |= {f"s{number}": sf.Source(Sized(np.arange(1, 60)), weight=0.5) for number in range(9)}
    recipe = sf.Recipe(sources=sources, steps=40, tokens_per_step=900, lr=1e-3)
    path = tmp_path_factory.mktemp("page") / "run.html"
    sf.forecast(recipe, sf.Layout(128), 12).write_html(path)
    return path


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_works_offline_and_keeps_text_as_text(browser, page_file, width):
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    for kind in ("request", "console", "pageerror", "dialog"):
        page.on(kind, lambda event, kind=kind: events.append((kind, getattr(event, "url", event))))
    page.goto(page_file.as_uri())
    assert events == [("request", page_file.as_uri())]
    assert page.locator("script, img").count() == 0
    assert page.locator("td").first.inner_text() == NASTY
    assert page.locator(".legend span").first.inner_text() == NASTY
    assert "is repeated" in page.locator(".warnings").inner_text()
    sizes = [chart.bounding_box() for chart in page.locator("figure svg").all()]
    assert len(sizes) == 7
    assert all(size["width"] > 250 and size["height"] > 100 for size in sizes)
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_huge_step_makes_a_small_page(tmp_path):
    recipe = sf.Recipe(sources={"a": Sized(np.arange(1, 60))}, steps=1, samples_per_step=60_000)
    sf.forecast(recipe, sf.Layout(8192, packed=True), 4).write_html(tmp_path / "run.html")
    assert 10_000 < (tmp_path / "run.html").stat().st_size < 1_000_000


def test_a_run_with_no_step_yet_has_a_page(tmp_path):
    source = sf.Source(Games(), window=sf.Window(episodes=4))
    sf.forecast(sf.Recipe(sources={"a": source}, samples_per_step=1)).write_html(
        tmp_path / "a.html"
    )
    assert "not there yet" in (tmp_path / "a.html").read_text()
