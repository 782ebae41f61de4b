"""Runs the manual's examples: a page's Python as one script, its commands in order, and its YAML through the schema."""

import fnmatch
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

from jcomposer.cli import main
from jcomposer.config import load
from jcomposer.config.composer.keys import RENAMED, TRANSLATED
from jcomposer.config.resolve import resolve
from jcomposer.config.schema import KEYS
from jcomposer.config.text import parse_yaml

ROOT = Path(__file__).parents[1]
PAGES = sorted(page for folder in ("", "docs", "docs/methods") for page in (ROOT / folder).glob("*.md"))
BLOCK = re.compile(r"^```(python|console|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@named([page for page in PAGES if BLOCK.search(page.read_text())])
@pytest.mark.long
def test_examples(page, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", script := types.ModuleType("example"))
    for language, text in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(compile(text, f"<{page.name}>", "exec"), vars(script))
        elif language == "yaml":
            content = parse_yaml(text, page.name)[0]
            resolve(load(content), KEYS if "inherits" in content else tuple(content))
        else:
            for line in text.splitlines():
                with pytest.raises(SystemExit) as exit:
                    main(shlex.split(line.removeprefix("$ jcomposer ")))
                assert not exit.value.code, line


@named(PAGES)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert not [target for target in targets if not (page.parent / target).exists()]
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)$", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_config_key_is_described():
    text = (ROOT / "docs" / "config.md").read_text()
    assert not [key for key in KEYS if f"`{key}`" not in text]


def test_every_key_of_composer_s_is_described():
    names = re.findall(r"`([\w*]+)`", (ROOT / "docs" / "composer.md").read_text())
    assert not [key for key in [*RENAMED, *TRANSLATED] if not any(fnmatch.fnmatch(key, name) for name in names)]
