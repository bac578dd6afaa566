"""How long an item that cannot be claimed is set aside."""

from dtpg.worker.scheduler.throttle import Throttle


def test_the_pause_doubles_while_refusals_go_on_and_is_short_again_after_a_calm():
    throttle, now, pauses = Throttle(), 0.0, []
    for _ in range(10):
        pauses.append(throttle.next_pause(0.5, now))
        now += pauses[-1] + 1
    assert pauses == [2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert throttle.next_pause(0.5, now + 60) == 2
