"""The manual against the code: its keys, links, paths and make targets."""

import re
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest
import yaml

from quantgate.config.schema import Comparing, Nightly, Recipe, Repair, Validation

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def defaults(kind, prefix=""):
    found = {}
    for entry in fields(kind):
        value = entry.default_factory() if entry.default is MISSING else entry.default
        if is_dataclass(value):
            found |= defaults(type(value), f"{prefix}{entry.name}.")
        else:
            found[prefix + entry.name] = None if value in ("", []) else value
    return found


def documented(*sections):
    parts = dict(part.split("\n", 1) for part in (ROOT / "docs/reference/keys.md").read_text().split("\n## "))
    rows = (row for name in sections for row in re.findall(r"(?m)^\| `([\w.]+)` \| (?:`(.*?)` )?\| \S", parts[name]))
    return {key: yaml.safe_load(default) for key, default in rows}


@pytest.mark.parametrize(
    ("kind", "sections", "not_taken"),
    [
        (Recipe, ["The model", "The run", "The weights", "Calibration", "The gate", "Repair", "Push"], []),
        (Validation, ["The run", "The gate"], ["overwrite", "save_minutes"]),
        (Repair, ["The run", "The gate", "Repair"], ["save_minutes"]),
        (Comparing, ["Compare"], []),
        (Nightly, ["Nightly"], []),
    ],
)
def test_the_page_of_keys_has_every_key_with_its_default(kind, sections, not_taken):
    assert {key: value for key, value in documented(*sections).items() if key not in not_taken} == defaults(kind)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_points_at_is_there(page):
    text, makefile = page.read_text(), (ROOT / "Makefile").read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
    folders = "quantgate|quantize|validate|calibrate|kernels|tests|testing|benchmarks"
    assert not [path for path in re.findall(rf"`((?:{folders})/[\w./]*)`", text) if not (ROOT / path).exists()]
    assert not [
        name for name in re.findall(r"make bench NAME=(\w+)", text) if not (ROOT / f"benchmarks/{name}.py").exists()
    ]
    if page.name != "CHANGELOG.md":
        assert not [name for name in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", text) if f"\n{name}:" not in makefile]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page for page in PAGES if page.name != "README.md" and f"({page.relative_to(ROOT)})" not in readme]
