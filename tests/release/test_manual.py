"""The code in the first release's manual still runs, each page in an empty folder."""

import pytest
from pages import assert_runs
from release.runs import STORED

PAGES = sorted((STORED / "manual").glob("*.txt"))


def test_no_page_is_missing():
    assert len(PAGES) == 15


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_still_runs(page, tmp_path):
    assert_runs(page.read_text(), tmp_path)
