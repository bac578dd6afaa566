"""Time the dashboard's pages on a large hub: python -m tests.benchmarks.dashboard"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import httpx

from dtpg.store.connect import connect
from tests.benchmarks.server import describe_durable_server, new_database, throwaway_server
from tests.support.postgres import apply_source

LOAD = """
insert into dtpg._instances
    (created_at, updated_at, request_id, kind, status, instance_id, name, input, tags)
select now() - interval '1 day' + n * interval '10 ms', now(), gen_random_uuid(), 'orchestration',
       '{status}', 'order-' || n, 'ProcessOrder', to_json(n), '{{"region": "eu"}}'
from generate_series(1, {count}) n;
insert into dtpg.work_items
    (key, execution, task, queue_id, bytes, created_at, ready_at, position)
select key, 0, 0, dtpg.queue_for(kind, name, version, priority, require), 20,
       created_at, created_at,
       nextval('dtpg.positions')
from dtpg._instances where status = 'pending' order by key;
update dtpg._instances set turns = 100000 where instance_id = 'order-1';
insert into dtpg.history
select key, turn, json_build_array(
    json_build_object('type', 'OrchestratorStarted', 'timestamp', now(), 'worker', 'orders'),
    json_build_object('type', 'TaskCompleted', 'id', turn, 'result', '1', 'worker', 'shipping'),
    json_build_object('type', 'TaskScheduled', 'id', turn + 1, 'name', 'ShipOrder'))
from dtpg._instances, generate_series(0, 99999) turn where instance_id = 'order-1';
update dtpg._instances
set input = (select to_json(string_agg(md5(n::text), '')) from generate_series(1, 500000) n)
where instance_id = 'order-2';
update dtpg._instances set turns = 1 where instance_id = 'order-4';
insert into dtpg.history
select o.key, 0, json_build_array(
    json_build_object('type', 'OrchestratorStarted', 'timestamp', now()),
    json_build_object('type', 'EventRaised', 'name', 'Scanned', 'input', large.input))
from dtpg._instances o, dtpg._instances large
where o.instance_id = 'order-4' and large.instance_id = 'order-2';
"""

# Each with a text that shows that it is the right page.
PAGES = {
    "Routing map": ("/", "Routing map"),
    "Metrics": ("/metrics", "dtpg_up 1"),
    "Instances": ("/instances", "Older"),
    "Search for an old id": ("/instances?q=order-10000", "order-10000<"),
    "Search with no match, by status": ("/instances?status=failed", "Continue the search"),
    "Search with no match, by tag": ("/instances?tag=region%3Dus", "Continue the search"),
    "An instance": ("/instance?id=order-3", "Timeline"),
    "An instance with 300,000 events": ("/instance?id=order-1", "of 100,000"),
    "An instance with a 15 MiB input": ("/instance?id=order-2", "The beginning of 15"),
    "An instance with a 15 MiB event": ("/instance?id=order-4", "Scanned"),
    "Workers": ("/workers", "No worker is connected"),
    "Entities": ("/entities", "No entities"),
}


def measure(url, requests):
    """Yield each page's times. Requests are spaced, so that the shared counts are read anew."""
    command = [sys.executable, "-c", "import dtpg.dashboard as d; d.serve(port=0)"]
    inherited = {name: value for name, value in os.environ.items() if name[:5] != "DTPG_"}
    environment = inherited | {"DTPG_DATABASE_URL": url, "DTPG_DASHBOARD_TOKEN": "benchmark"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = process.stdout.readline().split()[-1]
            headers = {"Authorization": "Bearer benchmark"}
            with httpx.Client(base_url=address, headers=headers, trust_env=False) as client:
                client.get("/workers")  # waits for the process to start
                for title, (path, expected) in PAGES.items():
                    times = []
                    for _ in range(requests):
                        time.sleep(0.2)
                        response = client.get(path)
                        if expected not in response.text:
                            raise SystemExit(f"{path} does not show {expected!r}: {response.text}")
                        times.append(1000 * response.elapsed.total_seconds())
                    yield title, times, len(response.content)
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=1_000_000, help="at least 100000")
    parser.add_argument("--requests", type=int, default=10, help="for each page")
    options = parser.parse_args()
    with throwaway_server() as server:
        server_url = server.url
        print(describe_durable_server(server_url))
        for status in ("completed", "pending"):
            with new_database(server_url) as url:
                apply_source(url)
                with connect(url) as connection:
                    connection.execute(LOAD.format(status=status, count=options.instances))
                    connection.execute("vacuum analyze")
                print(f"\n{options.instances:,} instances, all {status}")
                print(f"{'':34}{'median ms':>10}{'worst ms':>10}{'kB':>6}")
                for title, times, size in measure(url, options.requests):
                    median = statistics.median(times)
                    print(f"{title:34}{median:10.0f}{max(times):10.0f}{size / 1000:6.0f}")
                print(
                    f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores", flush=True
                )


if __name__ == "__main__":
    main()
