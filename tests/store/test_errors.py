"""An error's call stack tells whether it came before a procedure's commit."""

import pytest

import dtpg
from dtpg.store.errors import WORK_OF_PROCEDURES
from dtpg.store.session import Session


def test_every_procedure_that_commits_is_known_with_the_function_that_does_its_work(hub):
    procedures = hub.rows(
        "select proname, prosrc from pg_proc "
        "where pronamespace = 'dtpg'::regnamespace and prokind = 'p'"
    )
    assert {name for name, _ in procedures} == set(WORK_OF_PROCEDURES)
    for name, source in procedures:
        _, after_the_work = source.split(f"dtpg.{WORK_OF_PROCEDURES[name]}(")
        assert "commit;" in after_the_work


def test_data_that_an_error_quotes_is_not_taken_for_a_call_stack(url):
    with Session(url, "dtpg", "test", 30) as session, pytest.raises(dtpg.DatabaseError) as raised:
        session.rows("call dtpg.submit('start', $1, null)", [r'["submit(\u0000)"]'])
    assert raised.value.sqlstate == "22P05"
