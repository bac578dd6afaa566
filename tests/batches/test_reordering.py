"""Results that are written over the inputs go by position, so the order must not have changed."""

from datetime import timedelta

import pytest

import dtpg


@pytest.mark.parametrize(
    ("change", "is_refused"),
    [
        (lambda texts: texts.sort(key=len), True),
        (lambda texts: texts.reverse(), True),
        (lambda texts: texts.sort(key=lambda _: 0), False),
    ],
    ids=["sorted", "reversed", "unmoved"],
)
def test_no_caller_gets_anothers_result_from_a_list_that_was_overwritten(
    task_hub, change, is_refused
):
    def shout(ctx, texts):
        change(texts)
        texts[:] = [text.upper() for text in texts]
        return texts

    async def flow(ctx, _):
        texts = ["bb", "ccc", "a"]
        return await dtpg.when_all([ctx.call_activity("shout", input=text) for text in texts])

    worker = dtpg.Worker()
    worker.add_orchestrator(flow)
    worker.add_batch_activity(shout, max_size=3, max_wait=timedelta(seconds=10))
    task_hub.host(worker)
    state = task_hub.finish(task_hub.client.schedule_new_orchestration(flow))
    if is_refused:
        assert "Sort a copy" in state.failure_details.message
    else:
        assert state.get_output() == ["BB", "CCC", "A"]
