"""List the results whose script has other defaults now than at their commit. Rerun or delete each.

    python benchmarks/outdated.py            # of SCRIPT.csv, the scoreboard and the other programs' tables
    python benchmarks/outdated.py dreamer

It compares source text, so it also sees a change that has no effect on a task, such as a setting for images.
Record that in unaffected.toml, and the task is listed again only after a further change.
"""

import ast
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tyro

from benchmarks import scoreboard
from benchmarks.shared import RESULTS, ROOT, read_table, tasks_of
from common.migrations import settings_from_1

Defaults = dict[str, str]
# The other tables in results/ that depend on a script's defaults.
TABLES = {
    "ctdagger": ("flocking-links",),
    "dagger": ("flocking-links", "flocking-order", "flocking-size"),
    "diffusion_policy": ("chunks",),
    "gail": ("processes-time", "race-ppo-cartpole", "study-sweep"),
    "planet": ("overshooting",),
    "rlpd": ("race-sac",),
    "sac_rnn": ("race-sac_rnn",),
}


def defaults_in(source: str) -> Defaults:
    """The value of each field of Args, and the body of the rule, without comments or docstring."""
    defaults: Defaults = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef) and node.name.endswith("Args"):
            fields = [line for line in node.body if isinstance(line, ast.AnnAssign)]
            defaults |= {ast.unparse(field.target): ast.unparse(field.value) for field in fields if field.value}
        if isinstance(node, ast.FunctionDef) and node.name == "task_defaults":
            defaults[node.name] = "\n".join(ast.unparse(line) for line in node.body if not isinstance(line, ast.Expr))
    return defaults


@cache
def defaults_at(commit: str, script: str) -> Defaults:
    """A setting that was added since has the value with which such a run would be resumed, if there is one."""
    source = subprocess.check_output(["git", "-C", ROOT, "show", f"{commit}:{script}.py"], text=True)
    implied = settings_from_1({"env": ""}, script)
    as_text = {name: repr(tuple(value) if isinstance(value, list) else value) for name, value in implied.items()}
    return as_text | {"task_defaults": ""} | defaults_in(source)


def changes(before: Defaults, after: Defaults, flags: str) -> list[str]:
    """The settings that differ, but for those that the flags name."""
    named = {word.removeprefix("--").removeprefix("no-").replace("-", "_") for word in flags.split()}
    return sorted(name for name, value in after.items() if before.get(name, value) != value and name not in named)


def results(script: str) -> Iterator[tuple[str, str, str]]:
    """Each row's task, flags and commit."""
    tasks = tasks_of(script)
    for row in read_table(RESULTS / f"{script}.csv"):
        yield f"{script} {row['task']}", tasks.get(row["task"], {}).get("flags", ""), row["commit"]
    for row in read_table(scoreboard.TABLE):
        if row["task"].startswith(f"{script}/"):
            yield f"scoreboard {row['task']}", scoreboard.tasks()[row["task"]]["flags"], row["commit"]
    for table in TABLES.get(script, ()):
        for row in read_table(RESULTS / f"{table}.csv"):
            yield f"table {table}", "", row["commit"]


def checked_at(task: str) -> list[str]:
    """The commits up to which this task is known to be unaffected."""
    checks = tomllib.loads((ROOT / "benchmarks" / "unaffected.toml").read_text(encoding="utf-8"))
    return [commit for commit, reasons in checks.items() if any(fnmatchcase(task, pattern) for pattern in reasons)]


def main(scripts: tuple[str, ...] = (), /) -> None:
    """Print each outdated task, with the settings that have changed.

    Args:
        scripts: their names, without .py; none means all
    """
    for script in scripts or sorted(path.stem for path in ROOT.glob("benchmarks/tasks/*.toml")):
        now = defaults_in((ROOT / f"{script}.py").read_text(encoding="utf-8"))
        for task, flags, commit in dict.fromkeys(results(script)):
            since = [changes(defaults_at(each, script), now, flags) for each in (commit, *checked_at(task))]
            if all(since):
                print(f"{task}, at {commit}: {' '.join(since[0])}")


if __name__ == "__main__":
    tyro.cli(main)
