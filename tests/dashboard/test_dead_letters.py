from tests.dashboard.conftest import words
from tests.support.programs import eventually


async def sender(ctx, _):
    ctx.send_event("missing", "<b>paid</b>", data="<i>tea</i>")
    ctx.send_event("missing", "other")


def test_a_dead_letter_is_shown_as_text_and_can_be_resent_or_dropped(hub, visitor):
    assert "No dead letters" in visitor.page("/dead-letters")
    hub.serve(sender)
    hub.start(sender)
    first, second = ({"id": found.id} for found in eventually(hub.client.dead_letters))
    page = visitor.page("/dead-letters")
    assert "<b>" not in page and "<i>" not in page  # noqa: PT018
    assert 'No orchestration has the id "missing".' in words(page, "letters")
    visitor.sees('href="./dead-letters">Show them', "/")

    assert visitor.submit("/dead-letters", "resend", first).status_code == 404
    hub.start("receiver", instance_id="there")
    assert "Sent again." in visitor.submit("/dead-letters", "resend", first, to=" there ").text
    assert visitor.submit("/dead-letters", "resend", first).status_code == 409
    assert "No dead letters" in visitor.submit("/dead-letters", "delete", second).text

    hub.client.terminate_orchestration("there")
    assert "&lt;b&gt;paid&lt;/b&gt; (1)" in visitor.page("/instance", id="there")
