"""The manual is true: its code runs, its links resolve, and the reference leaves nothing out.

A page's Python blocks form one module. Each of its tests gets a hub on which the page's SQL blocks
have run.
"""

import dataclasses
import inspect
import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from markdown_it import MarkdownIt

import dtpg
from dtpg.store.connect import connect
from dtpg.testing import TaskHub
from dtpg.worker.hosting.importing import import_file
from tests.support import ROOT

DOCS = ROOT / "docs"
README = ROOT / "README.md"
GUIDES = [DOCS / "routing.md", DOCS / "porting.md", *sorted(DOCS.glob("guides/*.md"))]
REFERENCE = sorted(DOCS.glob("reference/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]


def code(page, language):
    """The page's blocks in one language, each on the lines that it has in the page."""
    text = ""
    for token in tokens(page):
        if token.type == "fence" and token.info == language:
            text += "\n" * (token.map[0] + 1 - text.count("\n")) + token.content
    return text


def write_module(page, folder):
    path = folder / f"page_{page.stem.replace('-', '_')}.py"
    path.write_text(code(page, "python"), encoding="utf-8")
    return path


def examples(page):
    return re.findall(r"^def (test_\w+)", code(page, "python"), re.MULTILINE)


def links(page):
    """The files and headings that the page links to."""
    found = [urlsplit(link.attrs["href"]) for link in inline(page, "link_open")]
    return [
        ((page.parent / link.path).resolve() if link.path else page, link.fragment)
        for link in found
        if not link.scheme
    ]


def anchors(page):
    found = tokens(page)
    titles = [
        found[at + 1].content for at, token in enumerate(found) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def words_in_code(*pages):
    spans = [span.content for page in pages for span in inline(page, "code_inline")]
    return set(re.findall(r"\w+", " ".join(spans)))


def test_the_readme_example_prints_what_it_says(url, tmp_path):
    result = subprocess.run(
        [sys.executable, write_module(README, tmp_path)],
        env={**os.environ, "DATABASE_URL": url},
        capture_output=True,
        text=True,
        check=False,
    )
    [promised] = re.findall(r"print\(.*# (.*)", code(README, "python"))
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{promised}\n", "")


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_every_guide_ends_in_a_test(page):
    assert examples(page)


@pytest.mark.parametrize(
    ("page", "example"),
    [
        pytest.param(page, name, id=f"{page.stem}-{name}")
        for page in GUIDES
        for name in examples(page)
    ],
)
def test_a_guides_example_passes(page, example, task_hub, tmp_path, monkeypatch):
    with connect(task_hub.url) as connection:
        connection.execute(code(page, "sql"))
    path = write_module(page, tmp_path)
    monkeypatch.setitem(sys.modules, path.stem, None)  # so that it is forgotten after the test
    test = getattr(import_file(path.stem, path), example)
    test(*[task_hub for _ in inspect.signature(test).parameters])


def test_the_sql_references_examples_run(url):
    with connect(url) as connection:
        connection.execute(code(DOCS / "reference/sql.md", "sql"))
        started = connection.execute("select instance_id, status from dtpg.instances").fetchall()
    assert started == [("order-1", "pending")]


def test_the_examples_pass_strict_mypy(tmp_path):
    modules = [write_module(page, tmp_path) for page in (README, *GUIDES)]
    # No example uses these libraries, and reading them would take most of the time.
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = true\nmypy_path = {ROOT}\nfollow_imports = silent\n"
        "[mypy-sqlalchemy.*,alembic.*,rich.*,numpy.*]\nfollow_imports = skip\n",
        encoding="utf-8",
    )
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *modules], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    broken = [
        f"{target}#{heading}"
        for target, heading in links(page)
        if not target.exists() or (heading and heading not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(DOCS.rglob("*.md")) - {target for target, _ in links(README)} == set()


def test_the_reference_has_every_public_name():
    assert set(dtpg.__all__) - words_in_code(*REFERENCE) == set()


def test_the_reference_has_every_method_field_and_parameter():
    documented = words_in_code(*REFERENCE, DOCS / "guides/testing.md")
    missing = []
    for owner in (TaskHub, *(getattr(dtpg, name) for name in dtpg.__all__)):
        if not isinstance(owner, type) or issubclass(
            owner, dtpg.HistoryEvent | dtpg.ReplaySafeLogger
        ):
            continue
        names = set(vars(owner))
        if dataclasses.is_dataclass(owner):
            names |= {field.name for field in dataclasses.fields(owner)}
        for name, member in vars(owner).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                names |= set(inspect.signature(member).parameters) - {"self"}
        missing += [f"{owner.__name__}: {name}" for name in names - documented if name[0] != "_"]
    assert not missing, ", ".join(missing)


def test_the_sql_reference_has_every_public_view_and_function(url):
    """What is public has a comment."""
    with connect(url) as connection:
        public = connection.execute("""
            select relname::text,
                   array(select attname::text from pg_attribute where attrelid = c.oid)
            from pg_class c
            where relnamespace = 'dtpg'::regnamespace and relkind = 'v'
              and obj_description(oid, 'pg_class') is not null
            union all
            select proname::text, proargnames from pg_proc
            where pronamespace = 'dtpg'::regnamespace
              and obj_description(oid, 'pg_proc') is not null
        """).fetchall()
    names = {word for name, parts in public for word in (name, *parts)}
    assert {"backlog", "start_orchestration"} <= names
    assert names - words_in_code(DOCS / "reference/sql.md") == set()


def test_the_architecture_names_only_files_that_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:dtpg|sql|tests)/[\w/.]+)`", text)
    assert len(paths) > 25
    assert [path for path in paths if not (ROOT / path).exists()] == []
