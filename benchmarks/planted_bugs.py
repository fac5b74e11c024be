"""Plant each fault of planted_bugs.toml in a copy of the project, and note a test of `make test` that fails.

python benchmarks/planted_bugs.py               # every script; writes benchmarks/results/planted-bugs.csv
python benchmarks/planted_bugs.py gail diayn

Only tests of behaviour count, and not those that compare source text. It exits non-zero if a fault survives.
"""

import csv
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import tyro
from run import RESULTS, ROOT, write_rows

FAULTS = tomllib.loads((ROOT / "benchmarks" / "planted_bugs.toml").read_text())
SHARED = ("world_models", "dagger", "parallel", "runs", "resume", "pvn_runs", "learning")
TABLE = RESULTS / "planted-bugs.csv"


def first_failure(script: str, project: Path, former: str) -> str:
    """The test that caught it before, or else among the script's own, and then the shared ones that run it."""
    own = "pvn_phases" if script in ("pvn_dagger", "pvn_bidomain", "pvn_sureal") else script
    shared = [f"tests/test_{name}.py" for name in SHARED]
    references = [f"tests/{path.name}" for path in project.glob(f"tests/test_reference_{script}.py")]
    selections = [[f"tests/{former}"]] * bool(former) + [[f"tests/test_{own}.py", *references], [*shared, "-k", script]]
    for selection in selections:
        command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-m", "not slow", *selection]
        output = subprocess.run(command, cwd=project, capture_output=True, text=True).stdout
        if failure := re.search(r"^FAILED tests/(\S+?::\w+)", output, re.MULTILINE):
            return failure[1]
    return ""


def plant(script: str, correct: str, faulty: str, former: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(shutil.copytree(ROOT, Path(scratch, "project"), ignore=shutil.ignore_patterns(".*", "runs")))
        path = project / f"{script}.py"
        path.write_text(path.read_text().replace(correct, faulty))
        return first_failure(script, project, former)


def main(scripts: tuple[str, ...] = (), /, survivors: bool = False) -> None:
    """Try the faults one at a time.

    Args:
        scripts: names without .py; none means all
        survivors: skip the faults that the table shows as caught
    """
    old = csv.DictReader(TABLE.read_text().splitlines()) if TABLE.exists() else []
    caught = {(row["script"], row["fault"]): row["caught_by"] for row in old}
    for script in scripts or FAULTS:
        for fault, (correct, faulty) in FAULTS[script].items():
            if not (survivors and caught.get((script, fault))):
                caught[script, fault] = plant(script, correct, faulty, caught.get((script, fault), ""))
                print(f"{script}: {fault}: {caught[script, fault] or 'SURVIVED'}", flush=True)

    listed = [(script, fault) for script in FAULTS for fault in FAULTS[script] if (script, fault) in caught]
    write_rows([{"script": key[0], "fault": key[1], "caught_by": caught[key]} for key in listed], TABLE)
    sys.exit(not all(caught[key] for key in listed))


if __name__ == "__main__":
    tyro.cli(main)
