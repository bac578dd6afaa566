from dtpg.worker.scheduler import unhosted
from dtpg.worker.scheduler.heartbeat import Heartbeat
from tests.support.programs import eventually


def test_unhosted_work_is_logged_once_and_only_if_it_lasts(caplog):
    work, typo, starting = (
        unhosted.UnhostedWork(),
        ("activity", "typo", "", None),
        ("entity", "a", "", None),
    )
    for now, routes in enumerate([[typo, starting], [typo], [typo], [], [typo], [typo]]):
        work.saw(routes, now)
    [message] = caplog.messages
    assert "activity 'typo'" in message


def test_a_worker_names_unhosted_work_but_not_what_a_limit_holds_back(hub, caplog, monkeypatch):
    def beat_with_a_survey(pulse, *arguments, beat=Heartbeat._beat):
        pulse._look_at = pulse._unhosted._due_at = 0  # else a slow beat puts it off for a minute
        beat(pulse, *arguments)

    monkeypatch.setattr(Heartbeat, "_beat", beat_with_a_survey)
    hub.client.set_limit("orchestration", "paused", concurrency=0)
    hub.start("paused")
    hub.start("typo", version="2")

    def paused(ctx, _):
        return None

    hub.serve(paused)
    [message] = eventually(lambda: caplog.messages)
    assert "orchestration 'typo' in version '2'" in message
