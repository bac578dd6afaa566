"""Turns SQL that is written for the schema `dtpg` into SQL for another hub.

All of dtpg's SQL, in sql/, in the revisions and in Python, names a hub's belongings in the ways
below. It is renamed when it is sent, before any value is put into it.
"""

import re
from functools import lru_cache

from dtpg.model.hubs import DEFAULT_SCHEMA

# The first rule that matches at a place applies. The schema is quoted, as it may be a keyword.
_RULES = (
    # A setting. Users set `dtpg.migration_wait`, which is the same for every hub.
    (r"current_setting\('dtpg\.migration_wait", "current_setting('dtpg.migration_wait"),
    (r"current_setting\(\s*'dtpg\.", "current_setting('dtpg.{}."),
    (r"set_config\(\s*'dtpg\.", "set_config('dtpg.{}."),
    # A channel, as in 'dtpg_ended'.
    (r"'dtpg_", "'dtpg.{}."),
    # An advisory lock, as in hashtext('dtpg lease'), and that of migrations.
    (r"hashtext\('dtpg ", "hashtext('dtpg.{} "),
    (r"x'647470676d696772'::bigint", "hashtextextended('dtpg.{} migration', 0)"),
    # The schema itself.
    (r"'dtpg'(?!')", "'{}'"),
    (r"\bschema dtpg\b(?!\.\w)", 'schema "{}"'),
    # A name in it. An error's type, as in 'dtpg.TaskFailedError', is none.
    (r"(?<=[{ ])dtpg\.(?=[\w., ]+}'::)", "{}."),  # in an array's literal, which takes no quotes
    (r"(?<![\w./])dtpg\.(?=[a-z_%])", '"{}".'),
)
_ANY_RULE = re.compile("|".join(f"({pattern})" for pattern, _ in _RULES))


def renamed(sql: str, schema: str) -> str:
    """`schema` must have passed `checked_schema`."""
    if schema == DEFAULT_SCHEMA:
        return sql
    return _ANY_RULE.sub(lambda found: _RULES[(found.lastindex or 0) - 1][1].format(schema), sql)


renamed_query = lru_cache(maxsize=1024)(renamed)
"""The same for a short text that is sent again and again."""


def renamed_channel(channel: str, schema: str) -> str:
    """A channel that the hub itself has named stays as it is."""
    return renamed(f"'{channel}", schema)[1:] if channel.startswith("dtpg_") else channel
