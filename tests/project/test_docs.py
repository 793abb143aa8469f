"""Each page's code runs, from top to bottom, in an empty folder.

That is: `python` blocks, and the `$ ` lines of `console` blocks. Before them, set-up hidden in
`<!-- python -->` runs, and each `yaml` block that starts with a file's name is saved under it.
"""

import re
from pathlib import Path

import pytest
from pages import assert_runs

import stepfeed as sf

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(```|<!-- )(python|yaml|console)\n(.*?)^(?:```|-->)", re.M | re.S)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def script_of(page):
    set_up, lines = [], []
    for fence, kind, text in BLOCK.findall(page.read_text()):
        if kind == "python":
            (lines if fence == "```" else set_up).append(text)
        elif kind == "yaml" and (name := re.match(r"# ([\w.]+\.yaml)", text)):
            set_up.append(f"__import__('pathlib').Path({name[1]!r}).write_text({text!r})")
        elif kind == "console":
            commands = re.findall(r"^\$ (.*)", text, re.M)
            lines += [f"__import__('subprocess').check_call({c!r}, shell=True)" for c in commands]
    return "\n".join(set_up + lines)


@pytest.mark.parametrize("page", list(filter(script_of, PAGES)), ids=name_of)
def test_the_code_runs(page, tmp_path):
    assert_runs(script_of(page), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    assert [name for name in map(name_of, PAGES[1:]) if name not in PAGES[0].read_text()] == []


def test_every_public_name_and_recipe_key_is_in_the_manual():
    interface, recipe = (
        (ROOT / "docs/reference" / name).read_text() for name in ("interface.md", "recipe.md")
    )
    assert [name for name in sf.__all__ + sf.schedules.__all__ if f"`{name}" not in interface] == []
    keys = [
        key for kind in (sf.Recipe, sf.Source, sf.Blend, sf.Window) for key in kind.model_fields
    ]
    assert [key for key in keys if f"`{key}`" not in recipe] == []
