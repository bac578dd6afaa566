"""The page of the dead letters, and its forms."""

from starlette.responses import Response

from dtpg.client import browsing
from dtpg.dashboard import inputs
from dtpg.dashboard.visit import ROWS, Visit
from dtpg.model.errors import InvalidArgumentError, OrchestrationStateError


def page(visit: Visit) -> Response:
    after = inputs.integer(visit.query, "after", 0, inputs.LAST_KEY) or 0
    rows = visit.client.run(browsing.dead_letters(after, ROWS + 1, 200))
    return visit.page("dead_letters", rows=rows[:ROWS], has_more=len(rows) > ROWS)


def manage(visit: Visit) -> Response:
    letter_id = inputs.integer(visit.query, "id", 0, inputs.LAST_KEY) or 0
    match visit.form.get("action"):
        case "resend":
            target = inputs.typed(visit.form, "to")
            was_there = visit.client.resend_dead_letter(letter_id, to=target)
        case "delete":
            was_there = visit.client.drop_dead_letter(letter_id)
        case other:
            raise InvalidArgumentError(f"This page has no action {other!r:.60}.")
    if not was_there:
        raise OrchestrationStateError(f"The dead letter {letter_id} is gone already.")
    return visit.go_to("dead-letters")
