import random

import psycopg
import pytest

from dtpg.store.connect import connect
from dtpg.store.statements import transaction_ending

ENDINGS = [
    "commit",
    "END",
    "abort work",
    "rollback",
    "rollback transaction and chain",
    "commit and no chain",
    "/* a /* b */ c */ Rollback -- to",
    "roLLback/**/work",
]
HARMLESS = [
    "",
    "select case when true then 1 end",
    "select 1 as commit, 2 as end",
    "select '; commit', 'it''s; end', '\\'",
    "select e'\\'; commit', E'\\\\'",
    "select e'a'\n'\\'; commit'",
    "select name'\\'",
    'select 1 as "; commit", 2 as """; end"',
    "select $$; commit$$, $a$ $$; end $A$; abort $a$",
    "select 1 as a$b$, 2 as é$$",
    "select 1 -- ; commit '\n",
    "select 1 /* /* ' */ ; commit */",
    "do $$ begin perform 1; end $$",
    "savepoint a; rollback to a; rollback work to savepoint a; release a",
    "prepare transaction as select 1; deallocate transaction",
    "select begin atomic from (select 1 as begin) t",
    "create or replace function pg_temp.f() returns void language sql begin atomic end",
    """create or replace function pg_temp.g() returns int language sql
       begin atomic select 1; select case when true then 1 end; end""",
]


def test_a_string_is_refused_exactly_if_the_server_would_end_the_transaction(direct_url):
    chance = random.Random(1)
    mixed = [chance.choices(3 * HARMLESS + ENDINGS, k=3) for _ in range(400)]
    with connect(direct_url) as connection:
        for text in [*ENDINGS, *HARMLESS, *map("\n;".join, mixed)]:
            connection.execute("begin; set local app.mark = 'open'")
            try:
                connection.execute(text, prepare=False)
            except psycopg.errors.NoActiveSqlTransaction:
                has_ended = True
            else:
                has_ended = connection.execute("show app.mark").fetchone() != ("open",)
            connection.execute("rollback")
            assert (transaction_ending(text) is not None) == has_ended, text


def test_preparing_the_transaction_ends_it():
    assert transaction_ending("select 1; prepare transaction 'a'") == "prepare"


@pytest.mark.parametrize("opening", ["'", "e'", '"', "$a$", "/*", "--"])
def test_an_unclosed_quote_or_comment_is_left_to_the_server(opening):
    assert transaction_ending(f"select {opening}; commit") is None
