"""`make migration`: writes the unreleased revision from migrations/changes/ and sql/.

A revision holds the hand-written changes to tables and data, then every function and view of sql/.
So the revision before it says which functions and views a database has, and none is needed here.
"""

import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent

_CLOCK = "tables/0_clock.sql"  # a function that a column's default calls
_CREATE = re.compile(
    r"^create (?:or replace )?(?=(?:function|procedure|view|trigger) )", re.MULTILINE
)
_OTHER_CREATE = re.compile(r"^create (?!or replace ).*", re.MULTILINE)
_ROUTINE = re.compile(
    r"^create (?:or replace )?(function|procedure) dtpg\.(\w+)(.*?)\blanguage\b",
    re.MULTILINE | re.DOTALL,
)
_VIEW = re.compile(r"^create (?:or replace )?view dtpg\.(\w+)", re.MULTILINE)
_COMMENT = re.compile(
    r"^comment on (function|procedure|view) dtpg\.(\w+) is\s+(?!null)", re.MULTILINE
)
_DEFAULT = re.compile(r"\bdefault\s+(?:'[^']*'|[^,)])+")


class GenerationError(Exception):
    """The revision cannot be written."""


class Signature(NamedTuple):
    """What `create or replace` cannot change. It can add a default, but not remove one."""

    words: list[str]
    defaults: int

    def can_become(self, other: "Signature") -> bool:
        return self.words == other.words and self.defaults <= other.defaults


def source_files(root: Path = ROOT) -> list[Path]:
    """Return the files of sql/ in the order in which they are applied."""
    folders = (root / "sql" / name for name in ("tables", "functions", "views", "access"))
    return [path for folder in folders for path in sorted(folder.glob("*.sql"))]


def revision_files(root: Path = ROOT) -> list[Path]:
    """Return the SQL file of each revision, oldest first. The last may not exist yet."""
    scripts = (root / "migrations" / "versions").glob("[0-9]*.py")
    return [path.with_suffix(".sql") for path in sorted(scripts)]


def release_of(revision_file: Path, root: Path = ROOT) -> str | None:
    """Return a release that has this revision. `make freeze-release` keeps the record."""
    for saved in sorted(root.glob("tests/upgrades/releases/*/hub.json")):
        if revision_file.name in json.loads(_read(saved))["digests"]:
            return saved.parent.name
    return None


def latest_sql(root: Path = ROOT) -> str:
    """Return what the latest revision must hold."""
    *_, previous_file, latest_file = revision_files(root)
    changes = f"migrations/changes/{_number(latest_file)}"
    previous, current = _read(previous_file), _definitions(root)
    outdated = ",".join(f"\n        '{name}'" for name in _outdated_routines(previous, current))
    parts = [
        f"-- Generated from {changes}/ and sql/ by `make migration`. Do not edit.\n",
        _section(root / "migrations" / "set_aside.sql.in", root).format(outdated=outdated),
        *(_section(path, root) for path in sorted((root / changes).glob("*.sql"))),
        current,
        *_removals(previous, current),
        _section(root / "migrations" / "carry_over.sql", root),
    ]
    return "\n".join(parts)


def generate(root: Path = ROOT) -> Path:
    """Write the latest revision, unless it is released, and return its file."""
    target = revision_files(root)[-1]
    if release := release_of(target, root):
        number = f"{int(_number(target)) + 1:04}"
        raise GenerationError(
            f"Revision {_number(target)} is part of dtpg {release}, and never changes. Begin the "
            f'next with `alembic revision --rev-id {number} -m "what it does"`, put its changes to '
            f"tables and data in migrations/changes/{number}/, and run `make migration` again."
        )
    target.write_text(latest_sql(root), encoding="utf-8", newline="\n")
    return target


def _definitions(root: Path) -> str:
    """Return the functions and views of sql/, in a form that replaces those of a database."""
    sections = []
    for path in source_files(root):
        if path.parent.name == "tables" and path != root / "sql" / _CLOCK:
            continue
        section = _CREATE.sub("create or replace ", _section(path, root))
        if other := _OTHER_CREATE.search(section):
            raise GenerationError(
                f"{path} has `{other[0]}`, which cannot be replaced in place. Move it to "
                "sql/tables/, and write the change by hand in migrations/changes/."
            )
        sections.append(section)
    return "\n".join(sections)


def _outdated_routines(previous: str, current: str) -> list[str]:
    """Name the routines that have left sql/, or that cannot be replaced in place."""
    wanted = _signatures(current)
    return sorted(
        name
        for name, signature in _signatures(previous).items()
        if name not in wanted or not signature.can_become(wanted[name])
    )


def _signatures(sql: str) -> dict[str, Signature]:
    found = {}
    for kind, name, header in _ROUTINE.findall(re.sub(r"--.*", "", sql)):
        if name in found:
            raise GenerationError(
                f"Two routines are named dtpg.{name}. Rights and revisions go by name: rename one."
            )
        bare, defaults = _DEFAULT.subn("", header)
        found[name] = Signature([kind, *re.findall(r"\w+|\S", bare)], defaults)
    return found


def _removals(previous: str, current: str) -> list[str]:
    """Return the statements that remove the views and comments that have left sql/."""
    views = set(_VIEW.findall(current))
    names = views | _signatures(current).keys()
    comments = set(_COMMENT.findall(previous)) - set(_COMMENT.findall(current))
    statements = [
        f"comment on {'view' if name in views else 'routine'} dtpg.{name} is null;\n"
        for _, name in sorted(comments)
        if name in names
    ]
    if gone := sorted(set(_VIEW.findall(previous)) - views):
        statements.append(f"drop view if exists {', '.join(f'dtpg.{name}' for name in gone)};\n")
    return statements


def _number(revision_file: Path) -> str:
    return revision_file.name.partition("_")[0]


def _section(path: Path, root: Path) -> str:
    return f"-- {path.relative_to(root).as_posix()}\n\n{_read(path).strip()}\n"


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


if __name__ == "__main__":
    try:
        print(f"Wrote {generate().relative_to(ROOT)}")
    except GenerationError as error:
        sys.exit(str(error))
