from tests.gateway.raw import RawWorker, complete


def events_in(item):
    news = item.orchestratorRequest.newEvents
    return [event.eventRaised.input.value for event in news if event.HasField("eventRaised")]


def test_an_event_that_comes_during_an_sdks_last_turn_goes_to_a_new_instance(gateway, native):
    worker = RawWorker(gateway)
    native.client.raise_or_start("cart", "a", "item", data=1)
    last_turn = worker.take()
    native.client.raise_or_start("cart", "a", "item", data=2)
    worker.decide(last_turn, (0, complete()))
    first_turn = worker.take()
    assert (events_in(last_turn), events_in(first_turn)) == (["1"], ["2"])
    worker.decide(first_turn, (0, complete()))
    assert native.wait("a").runtime_status.name == "COMPLETED"
    assert native.is_empty("promised_events", "_dead_letters")
