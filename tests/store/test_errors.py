"""An error's call stack tells whether it came before a procedure's commit."""

from dtpg.store.errors import WORK_OF_PROCEDURES


def test_every_procedure_that_commits_is_known_with_the_function_that_does_its_work(hub):
    procedures = hub.rows(
        "select proname, prosrc from pg_proc "
        "where pronamespace = 'dtpg'::regnamespace and prokind = 'p'"
    )
    assert {name for name, _ in procedures} == set(WORK_OF_PROCEDURES)
    for name, source in procedures:
        _, after_the_work = source.split(f"dtpg.{WORK_OF_PROCEDURES[name]}(")
        assert "commit;" in after_the_work
