"""How many children a worker has, and what it refuses before it starts any."""

import contextlib
import functools
import os
import sys
import types

import pytest

import dtpg
from dtpg.worker.hosting import cores
from dtpg.worker.hosting.slot_groups import PROCESSES, slot_groups
from dtpg.worker.worker import config_of
from tests.processes import hosted


def processes(options=None, **activity_options):
    worker = dtpg.Worker(**options or {})
    worker.add_activity(hosted.echo, process=True, **activity_options)
    return slot_groups(config_of(worker))[PROCESSES].slots


def test_the_number_is_the_argument_or_the_setting_or_that_of_the_cores(monkeypatch):
    assert processes({"max_activities": 10_000}) == cores.usable_cores()
    monkeypatch.setenv("DTPG_MAX_PROCESSES", "7")
    assert (processes(), processes({"max_processes": 5})) == (7, 5)
    assert (processes({"max_activities": 3}), processes(max_concurrency=2)) == (3, 2)


def test_a_bad_number_is_refused(monkeypatch):
    with pytest.raises(dtpg.ConfigurationError, match="max_processes is 0"):
        dtpg.Worker(max_processes=0)
    monkeypatch.setenv("DTPG_MAX_PROCESSES", "many")
    with pytest.raises(dtpg.ConfigurationError, match=r"DTPG_MAX_PROCESSES .* whole number"):
        processes()


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/cpu.max": "10000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        (
            "3:cpu,cpuacct:/docker/unmounted",
            {"cpu,cpuacct/cpu.cfs_quota_us": "200", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            2,
        ),
    ],
)
def test_cores_are_bounded_by_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, expected
):
    for name, text in {"memberships": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(cores, "_MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cores.usable_cores() == expected


def test_what_a_child_cannot_import_is_refused_at_registration(monkeypatch):
    def closure(ctx, _): ...

    notebook = types.ModuleType("__main__")
    exec("def cell(ctx, _): ...", vars(notebook))
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    for code, words in [
        (lambda ctx, _: None, "is a lambda.* top level"),
        (closure, "inside a function.* top level"),
        (functools.partial(closure), "inside a function"),
        (notebook.cell, r"notebook.* Move it to a \.py file"),
    ]:
        with pytest.raises(dtpg.ConfigurationError, match=f'"work" .*{words}'):
            dtpg.Worker().add_activity(code, name="work", process=True)
    with pytest.raises(dtpg.ConfigurationError, match=r"lifespan .* is a lambda"):
        dtpg.Worker(lifespan=lambda: None).add_activity(hosted.echo, process=True)


def test_what_cannot_be_pickled_is_refused_before_the_worker_connects(tmp_path):
    wrapper = functools.wraps(hosted.echo)(lambda ctx, value: value)
    for code, lifespan, subject in [
        (wrapper, None, 'The activity "echo"'),
        (hosted.echo, hosted.lifespan(tmp_path), "The lifespan"),
        (hosted.echo, contextlib.closing(sys.stderr), "The lifespan"),
    ]:
        worker = dtpg.Worker("host=/nowhere", lifespan=lifespan)
        worker.add_activity(code, process=True)
        with pytest.raises(dtpg.ConfigurationError, match=f"{subject}.* cannot be passed"):
            worker.start()


def test_a_process_activity_cannot_be_transactional():
    with pytest.raises(dtpg.ConfigurationError, match="both process=True and transactional=True"):
        dtpg.Worker().activity(process=True, transactional=True)(hosted.echo)
