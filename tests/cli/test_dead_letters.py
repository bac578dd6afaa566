from tests.support.programs import eventually


async def sender(ctx, _):
    for number in range(3):
        ctx.send_event("missing", "paid", data={"number": number})


def test_dead_letters_are_listed_resent_and_dropped(hub, cli):
    assert "no dead letters" in cli("dead-letters").stderr
    hub.serve(sender)
    sender_id = hub.start(sender)
    ids = [letter.id for letter in eventually(hub.client.dead_letters)]
    assert 'No orchestration has the id "missing"' in cli("dead-letters").stdout
    assert f"--after {ids[1]}" in cli("dead-letters", "--limit", 2).stderr
    assert cli("dead-letters", "--ids", "--after", ids[1]).stdout == f"{ids[2]}\n"
    first = cli.json("dead-letters", "--target", "missing")[0]
    assert (first["payload"], first["sender_id"]) == ({"number": 0}, sender_id)
    assert 'dead_letters: The event "paid" (3 kept' in cli("doctor", code=1).stdout

    assert "No orchestration has the id" in cli.error("dead-letters", "resend", ids[0], code=3)
    hub.start("receiver", instance_id="there")
    resent = cli("dead-letters", "resend", ids[0], 999, "--to", "there", code=3)
    assert (resent.stdout, "999" in resent.stderr) == (f"Resent {ids[0]}.\n", True)
    assert "--yes" in cli("dead-letters", "drop", *ids[1:], input="n\n", code=1).stderr
    cli("dead-letters", "drop", *ids[1:], "--yes")
    assert hub.client.dead_letters() == []

    hub.client.terminate_orchestration("there")
    assert "paid (1)" in cli("show", "there").stdout
    assert cli.json("show", "there")["unread_events"] == {"paid": 1}
