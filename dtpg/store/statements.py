"""Finds, in a string of SQL, a statement that would end the transaction around it.

Inside a transaction block nothing else can: PostgreSQL refuses it to procedures and `do` blocks.
"""

import re
from collections.abc import Iterator

_ENDINGS = ("commit", "end", "rollback", "abort", "prepare")
_LETTER = r"a-z_\x80-\U0010ffff"
_TOKEN = re.compile(
    rf"""
      --[^\n\r]*
    | /\*
    | [eE]'(?:[^'\\]++|\\.|''|'[ \t\f]*+(?:--[^\n\r]*+)?[\n\r](?:\s|--[^\n\r]*+)*+')*+'?
    | '[^']*+'?
    | "[^"]*+"?
    | (?P<tag>\$(?:[A-Z{_LETTER}][A-Z{_LETTER}0-9]*)?\$) .*? (?:(?P=tag)|\Z)
    | [A-Z{_LETTER}][A-Z{_LETTER}0-9$]*
    | [;()]
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ROUTINE = re.compile(r"create (or replace )?(function|procedure)\b")


def transaction_ending(text: str) -> str | None:
    """Return the first word of such a statement, or None if there is none."""
    lowered = text.lower()
    if not any(word in lowered for word in _ENDINGS):
        return None
    for first, *rest in _openings(text):
        if first == "prepare":
            is_ending = rest[:1] == ["transaction"] and rest[1:2] not in (["as"], ["("])
        else:  # `rollback to` names a savepoint
            is_ending = first in _ENDINGS and "to" not in rest[:2]
        if is_ending:
            return first
    return None


def _openings(text: str) -> Iterator[list[str]]:
    """Give the first four tokens of each statement."""
    opening: list[str] = []
    previous, depth, is_in_body = "", 0, False
    for token in _tokens(text):
        if is_in_body:  # of a routine, which has semicolons of its own
            is_in_body = not (token == "end" and previous == ";")
        elif token == ";":
            if opening:
                yield opening
            opening = []
        elif (previous, token, depth) == ("begin", "atomic", 0):
            is_in_body, previous = bool(_ROUTINE.match(" ".join(opening))), ";"
            continue
        else:
            depth += (token == "(") - (token == ")")
            if len(opening) < 4:
                opening.append(token)
        previous = token
    if opening:
        yield opening


def _tokens(text: str) -> Iterator[str]:
    """Give words, quoted texts, semicolons and parentheses, in lower case."""
    position = 0
    while found := _TOKEN.search(text, position):
        token, position = found[0], found.end()
        if token == "/*":
            position = _end_of_comment(text, position)
        elif not token.startswith("--"):
            yield token.lower()


def _end_of_comment(text: str, position: int) -> int:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, position):
        depth += 1 if edge[0] == "/*" else -1
        if depth == 0:
            return edge.end()
    return len(text)
