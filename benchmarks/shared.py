"""What the benchmarks share: the project's folders, tables of results, and running a script.

It imports no torch, since a process's peak memory counts that of its parent.
"""

import csv
import json
import os
import shlex
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
IMAGES = ROOT / "docs" / "images"
RUNS = Path("runs", "benchmarks")

Row = dict[str, Any]


def read_table(path: Path) -> list[Row]:
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def write_table(rows: list[Row], path: Path) -> None:
    """A row that does not name its commit gets the present one."""
    commit = commit_of(ROOT)
    rows = [row | {"commit": row.get("commit") or commit} for row in rows]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    partial = path.with_name(f".{path.name}")
    with partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    partial.replace(path)


def replace_rows(rows: list[Row], path: Path, by: Sequence[str] = ("task", "seed")) -> None:
    """Add rows to a table, in place of any with the same values in the columns `by`. It is sorted by those."""

    def key(row: Row) -> tuple[Any, ...]:
        return tuple(int(row[column]) if column == "seed" else str(row[column]) for column in by)

    replaced = {key(row) for row in rows}
    old = read_table(path) if path.exists() else []
    kept = [row for row in old if key(row) not in replaced]
    write_table(sorted([*kept, *rows], key=key), path)


def tasks_of(script: str, names: Sequence[str] = ()) -> dict[str, Row]:
    """The flags and seeds of these tasks of benchmarks/tasks/SCRIPT.toml, or of all."""
    path = ROOT / "benchmarks" / "tasks" / f"{script}.toml"
    if not path.is_file():
        sys.exit(f"{path} does not exist.")
    tasks = tomllib.loads(path.read_text(encoding="utf-8"))
    if not set(names) <= tasks.keys():
        sys.exit(f"Choose tasks from: {' '.join(tasks)}")
    return {name: tasks[name] for name in names or tasks}


def with_project() -> dict[str, str]:
    """The environment variables under which `python -m tools` works in any folder."""
    paths = [str(ROOT), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def fresh_run(flags: str, folder: Path) -> list[str]:
    """A script's arguments for a new run in `folder`, on the CPU unless the flags name a device."""
    return ["--device", "cpu", *shlex.split(flags), "--run-dir", str(folder), "--overwrite"]


def commit_of(project: Path) -> str:
    """Empty outside a git checkout."""
    found = subprocess.run(["git", "-C", project, "rev-parse", "--short", "HEAD"], capture_output=True, text=True)
    return found.stdout.strip()


def edited_copy(script: str, edit: Sequence[str], folder: Path) -> Path:
    """The script with one text replaced by another, as a reader would change it for an exercise."""
    old, new = edit
    source = (ROOT / f"{script}.py").read_text(encoding="utf-8")
    if source.count(old) != 1:
        sys.exit(f"{script}.py must have this text exactly once: {old}")
    copy = folder / f"{script}.py"
    folder.mkdir(parents=True, exist_ok=True)
    copy.write_text(source.replace(old, new), encoding="utf-8")
    return copy


def last_logged(folder: Path, tag: str) -> float:
    """The mean of a run's last ten values of a tag, or NaN if it has none."""
    values = [float(row["value"]) for row in read_table(folder / "metrics.csv") if row["tag"] == tag]
    return fmean(values[-10:] or [float("nan")])


def run_script(script: str, flags: str, folder: Path, edit: Sequence[str] = ()) -> Row:
    """The result of a new run in its own process, that process's peak memory and CPU time, and the commit."""
    program = edited_copy(script, edit, folder / "edited") if edit else ROOT / f"{script}.py"
    command = [sys.executable, str(program), *fresh_run(flags, folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=with_project()) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, shlex.join(command))

    unit = 1 if sys.platform == "darwin" else 1024  # bytes in one of ru_maxrss
    costs = {"peak_mb": round(usage.ru_maxrss * unit / 1e6), "cpu_seconds": round(usage.ru_utime + usage.ru_stime)}
    return json.loads(output.splitlines()[-1]) | costs | {"commit": commit_of(ROOT)}
