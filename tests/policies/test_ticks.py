import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim

from dtpg.model.schedules import parse_cron
from dtpg.store.scheduler import as_json

ZONES = [
    *("UTC", "America/New_York", "Europe/Dublin", "Asia/Kathmandu", "Australia/Sydney"),
    *("America/Santiago", "America/Havana"),  # their clocks change at midnight
]
ODD_ZONES = ["Pacific/Chatham", "Australia/Lord_Howe", "Antarctica/Troll"]
"""They change at a quarter to, by half an hour, and by two hours."""
MINUTES = ["*", "0", "30", "*/15", "5,50", "10-40/7"]
HOURS = ["*", "0", "1", "2", "23", "*/2", "0-3", "2,3"]
DAYS = ["*", "*", "1", "31", "L", "LW", "*/5", "10-20"]
MONTHS = ["*", "*", "3,10", "JAN-JUL", "*/2"]
WEEKDAYS = ["*", "*", "0", "7", "MON-FRI", "5L", "1#2", "*/3"]


def tick(hub, cron, zone, moment, step=1):
    schedule = as_json({"fields": parse_cron(cron), "timezone": zone})
    query = "select dtpg.tick_from(jsonb_populate_record(null::dtpg._schedules, %s), %s, %s)"
    return hub.value(query, schedule, moment, step).astimezone(UTC)


def changes(zone):
    """An hour just before each change of the clocks in 2024."""
    hours = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=n) for n in range(366 * 24)]
    offsets = [hour.astimezone(ZoneInfo(zone)).utcoffset() for hour in hours]
    return [hour for hour, a, b in zip(hours, offsets, offsets[1:], strict=False) if a != b]


def oracle(cron, zone, after):
    for found in CronSim(cron, after.astimezone(zone)):
        moment = found.astimezone(UTC)
        if moment.astimezone(zone).hour == found.hour:  # it can name a midnight that was skipped
            yield moment


def test_ticks_are_those_of_cronsim_in_any_zone_and_season(hub):
    choose = random.Random(7)
    for zone in ZONES:
        moments = [*changes(zone), datetime(2024, 2, 27, tzinfo=UTC)]
        for case in range(40):
            dates = (DAYS, MONTHS, WEEKDAYS) if case % 3 == 0 else ("*", "*", "*")
            cron = " ".join(map(choose.choice, (MINUTES, HOURS, *dates)))
            last = choose.choice(moments) - timedelta(minutes=choose.randrange(-45, 90))
            ticks = oracle(cron, ZoneInfo(zone), last)
            for _ in range(4):
                # It repeats a moment when two skipped times both tick at the change.
                expected = next(found for found in ticks if found > last)
                assert tick(hub, cron, zone, last) == expected, (cron, zone, last)
                assert tick(hub, cron, zone, expected, -1) == expected, (cron, zone, expected)
                assert tick(hub, cron, zone, expected - timedelta(seconds=1), -1) <= last
                last = expected


@pytest.mark.parametrize("zone", [ZONES[1], *ODD_ZONES])
def test_a_wildcard_follows_real_time_and_a_fixed_time_ticks_once_a_day(hub, zone):
    quarter = timedelta(minutes=15)
    for change in changes(zone):
        for moment in (change + quarter * n for n in range(-10, 16)):
            assert tick(hub, "*/15 * * * *", zone, moment) == moment + quarter
            assert tick(hub, "*/15 * * * *", zone, moment + quarter / 2, -1) == moment
        for cron in ("45 1 * * *", "15 2 * * *", "0 3 * * *"):
            ticks = [change - timedelta(hours=36)]
            for _ in range(3):
                ticks.append(tick(hub, cron, zone, ticks[-1]))
            days = [found.astimezone(ZoneInfo(zone)).toordinal() for found in ticks[1:]]
            assert days == list(range(days[0], days[0] + 3))
