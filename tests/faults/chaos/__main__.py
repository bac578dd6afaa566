"""`python -m tests.faults.chaos --seconds 600`"""

import argparse
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from tests.faults.chaos.run import run

parser = argparse.ArgumentParser(
    description="Run mixed workflows under random faults, and check them."
)
parser.add_argument("--seconds", type=float, default=60, help="at least this long")
parser.add_argument("--workflows", type=int, default=0, help="and at least this many workflows")
parser.add_argument("--faults", type=int, default=0, help="and at least this many faults")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
parser.add_argument("--bin-dir", help="the bin folder of a PostgreSQL")
parser.add_argument(
    "--plain", dest="is_sealed", action="store_false", help="with no encryption and no store"
)
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="dtpg-chaos-"))
print(f"Seed {options.seed}. Logs are in {folder}.", flush=True)
report = run(folder, **vars(options))
print(f"{report.workflows} workflows and {sum(report.faults.values())} faults: {report.faults}")
print("Beside them:", {kind: len(found) for kind, found in vars(report.expected).items()})
for role in report.memory[0] if report.memory else ():
    tenths = [report.memory[(len(report.memory) - 1) * i // 10][role] for i in range(1, 11)]
    print(f"Megabytes of the {role} at each tenth of the run:", *tenths)
print(*report.problems or ["Every promise was kept."], sep="\n")
if not report.problems:
    shutil.rmtree(folder)
sys.exit(bool(report.problems))
