"""Plant each fault of benchmarks/faults/ in a copy of the project, and note a test of `make test` that fails.

    python benchmarks/planted_bugs.py               # every script; writes benchmarks/results/planted-bugs.csv
    python benchmarks/planted_bugs.py gail diayn
    python benchmarks/planted_bugs.py gail --only "classes are swapped"

Only tests of behaviour count, and not those that compare source text. At the end the catching tests run with no fault,
and one that fails then too does not count. It exits non-zero if a fault survives.
"""

import multiprocessing
import os
import shutil
import sys
import tempfile
import tomllib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import pytest
import tyro

from benchmarks.shared import RESULTS, ROOT, read_table, write_table

TABLE = RESULTS / "planted-bugs.csv"
# Tests of several scripts, by their paths in tests/.
SHARED = (
    "test_world_models.py",
    "test_dagger.py",
    "envs/test_interventions.py",
    "envs/test_parallel.py",
    "run/test_runs.py",
    "run/test_resume.py",
    "test_pvn_runs.py",
)
# Importing these takes longer than most tests do, so it happens once, in a process from which each pytest is forked.
LIBRARIES = ["torch", "torch._dynamo", "torch.utils.tensorboard", "matplotlib.figure", "gymnasium", "tyro", "pytest"]
FORKS = multiprocessing.get_context("forkserver")


class Fault(NamedTuple):
    script: str
    name: str
    correct: str
    faulty: str


def read_faults() -> list[Fault]:
    faults = []
    for path in sorted(ROOT.glob("benchmarks/faults/*.toml")):
        for name, (correct, faulty) in tomllib.loads(path.read_text(encoding="utf-8")).items():
            faults.append(Fault(path.stem, name, correct, faulty))
    return faults


# ---- Running tests in a copy of the project. A test's id is its path in tests/, its name and any [case]. ----


def without_case(test: str) -> str:
    return test.partition("[")[0]


def id_of(item: pytest.Item | pytest.TestReport) -> str:
    return item.nodeid.removeprefix("tests/")


def script_of(item: Any) -> str | None:
    """The script of this case, if it is one of a test that takes several."""
    script = item.callspec.params.get("script") if hasattr(item, "callspec") else None
    return getattr(script, "name", None)


@dataclass
class Selection:
    """A pytest plugin that leaves out tests, and notes the outcomes of the rest."""

    script: str | None = None  # other scripts' cases are left out
    only: set[str] | None = None
    excluded: set[str] = field(default_factory=set)
    passed: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if id_of(item) not in self.excluded]
        if self.only is not None:
            items[:] = [item for item in items if id_of(item) in self.only]
        if self.script:
            own = [item for item in items if script_of(item) == self.script]
            general = [item for item in items if script_of(item) is None]
            items[:] = own + general

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self.passed.append(id_of(report))
        if report.when == "call" and report.failed:
            self.failed.append(id_of(report))
            if self.script:
                pytest.exit("caught")


def run_pytest(project: Path, groups: list[list[str]], selection: Selection) -> Selection:
    """One group of tests after another, until one has a failure."""
    os.chdir(project)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
    options = ["--tb=no", "-m", "not slow", "--basetemp", str(project.with_name("tmp"))]
    for tests in groups:
        pytest.main([*options, *(f"tests/{test}" for test in tests)], plugins=[selection])
        if selection.failed:
            break
        selection.excluded.update(selection.passed)
    return selection


def run_in_copy(fault: Fault | None, groups: list[list[str]], selection: Selection) -> Selection:
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        shutil.copytree(ROOT, project, ignore=shutil.ignore_patterns(".*", "runs", "build", "docs"))
        if fault:
            path = project / f"{fault.script}.py"
            path.write_text(path.read_text(encoding="utf-8").replace(fault.correct, fault.faulty), encoding="utf-8")
        with ProcessPoolExecutor(1, FORKS) as process:
            return process.submit(run_pytest, project, groups, selection).result()


# ---- Catching the faults ----


def is_defined(test: str) -> bool:
    file, _, name = test.partition("::")
    path = ROOT / "tests" / file
    return path.is_file() and f"def {name}(" in path.read_text(encoding="utf-8")


def catch(fault: Fault, former: str, broken: set[str]) -> str:
    """A test that fails: the one that did before, or else one of the script's own, or else a shared one."""
    is_later_phase = fault.script in ("pvn_dagger", "pvn_bidomain", "pvn_sureal")
    own = ["test_pvn_phases.py" if is_later_phase else f"test_{fault.script}.py"]
    own += [path.name for path in ROOT.glob(f"tests/test_reference_{fault.script}.py")]
    groups = [own, list(SHARED)]
    if is_defined(former):
        groups.insert(0, [former])

    failed = run_in_copy(fault, groups, Selection(fault.script, excluded=set(broken))).failed
    test = failed[0] if failed else ""
    print(f"{fault.script}: {fault.name}: {test or 'SURVIVED'}", flush=True)
    return test


def broken_among(tests: list[str]) -> set[str]:
    """Those that do not pass even with no fault planted."""
    functions = sorted({without_case(test) for test in tests})
    return set(tests) - set(run_in_copy(None, [functions], Selection(only=set(tests))).passed)


def catch_all(faults: list[Fault], former: dict[Fault, str], jobs: int) -> dict[Fault, str]:
    """A fault whose test proves to be broken is tried again without that test."""
    caught: dict[Fault, str] = {}
    broken: set[str] = set()
    with ThreadPoolExecutor(jobs) as pool:
        while faults:
            tests = pool.map(lambda fault: catch(fault, former.get(fault, ""), broken), faults)
            caught.update(zip(faults, tests, strict=True))

            catching = sorted({caught[fault] for fault in faults if caught[fault]})
            shares = [catching[start::jobs] for start in range(min(jobs, len(catching)))]
            for test in sorted(set().union(*pool.map(broken_among, shares))):
                print(f"{test} fails with no fault, so it does not count.", flush=True)
                broken.add(test)
            faults = [fault for fault in faults if caught[fault] in broken]
    return {fault: without_case(test) for fault, test in caught.items()}


def main(scripts: tuple[str, ...] = (), /, only: str = "", survivors: bool = False, jobs: int = 2) -> None:
    """Try each fault on its own.

    Args:
        scripts: names without .py; none means all
        only: take the faults whose names contain this text
        survivors: skip the faults that the table shows as caught
        jobs: faults at a time
    """
    faults = read_faults()
    rows = read_table(TABLE) if TABLE.exists() else []
    listed = {(row["script"], row["fault"]): row["caught_by"] for row in rows}
    caught = {fault: listed[fault.script, fault.name] for fault in faults if (fault.script, fault.name) in listed}

    chosen = [fault for fault in faults if only in fault.name and (fault.script in scripts or not scripts)]
    if not chosen:
        sys.exit("No fault in benchmarks/faults/ matches.")
    if survivors:
        chosen = [fault for fault in chosen if not caught.get(fault)]
    for fault in chosen:
        if (ROOT / f"{fault.script}.py").read_text(encoding="utf-8").count(fault.correct) != 1:
            sys.exit(f"{fault.script}: {fault.name}: its first text must occur exactly once in the script.")

    FORKS.set_forkserver_preload(LIBRARIES)
    caught |= catch_all(chosen, caught, jobs)
    tried = [fault for fault in faults if fault in caught]
    commits = {(row["script"], row["fault"]): row["commit"] for row in rows}
    rows = []
    for fault in tried:
        commit = "" if fault in chosen else commits[fault.script, fault.name]
        rows.append({"script": fault.script, "fault": fault.name, "caught_by": caught[fault], "commit": commit})
    write_table(rows, TABLE)

    surviving = [f"Survived: {fault.script}: {fault.name}" for fault in tried if not caught[fault]]
    if surviving:
        sys.exit("\n".join(surviving))


if __name__ == "__main__":
    tyro.cli(main)
