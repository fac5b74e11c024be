"""What the defaults learn: run the tasks of scoreboard.toml, and write the table of docs/scoreboard.md.

python benchmarks/scoreboard.py                                      # every task
python benchmarks/scoreboard.py dreamer/Acrobot gail --seeds 11      # one task, and all of a script's
python benchmarks/scoreboard.py --table-only
"""

import statistics
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tyro

import common
from benchmarks.shared import RESULTS, ROOT, RUNS, Row, read_table, replace_rows, run_script
from common.env.verdict import random_return

TABLE = RESULTS / "scoreboard.csv"
PAGE = ROOT / "docs" / "scoreboard.md"
SEEDS = [11, 12, 13]
HEADER = "| Script | Task | Median | Target | Reached | Seeds | Worst | Random | Steps | Minutes | Others |"


def tasks() -> dict[str, Row]:
    scripts = tomllib.loads((ROOT / "benchmarks" / "scoreboard.toml").read_text(encoding="utf-8"))
    return {f"{script}/{name}": task for script, named in scripts.items() for name, task in named.items()}


def measure(name: str, task: Row, seed: int) -> Row:
    """Random play is scored only for a return. Any other score has its `chance`."""
    folder = RUNS / "scoreboard" / name / f"seed-{seed}"
    result = run_script(name.partition("/")[0], f"{task['flags']} --seed {seed}", folder)
    env = common.run_dir.read_args(folder / "args.json")["env"]
    random = task["chance"] if "score" in task else random_return(common.RunArgs(env=env))
    scores = {"score": round(result[task.get("score", "return_mean")], 3), "random": round(random, 3)}
    return {"task": name, "seed": seed, **scores} | {key: result[key] for key in ("steps", "cpu_seconds", "commit")}


def shown(value: float) -> str:
    return f"{value:.2f}" if abs(value) < 10 else f"{value:,.0f}"


def table_lines(rows: list[Row]) -> Iterator[str]:
    """A target is reached if the median is at it, and every seed is at least halfway there from random play."""
    yield HEADER
    yield "|---" * (HEADER.count("|") - 1) + "|"
    for name, task in tasks().items():
        script, _, title = name.partition("/")
        label = f"`{script}.py` | {title}"
        runs = [row for row in rows if row["task"] == name]
        others = task.get("others", "")
        if not runs:
            yield f"| {label} | | {shown(task['target'])} | Unmeasured | 0 | | | | | {others} |"
            continue

        returns = [float(row["score"]) for row in runs]
        median = statistics.median(returns)
        random = float(runs[0]["random"])
        reached = "Yes" if median >= task["target"] and min(returns) >= (random + task["target"]) / 2 else "No"
        if len(runs) < min(3, len(task.get("seeds", SEEDS))):
            reached += " so far"
        minutes = statistics.median(float(row["cpu_seconds"]) for row in runs) / 60
        verdict = f"{shown(median)} | {shown(task['target'])} | {reached}"
        spread = f"{len(runs)} | {shown(min(returns))} | {shown(random)}"
        yield f"| {label} | {verdict} | {spread} | {int(runs[0]['steps']):,} | {minutes:.1f} | {others} |"


def page_with_table() -> str:
    before, _, rest = PAGE.read_text(encoding="utf-8").partition(HEADER)
    _, _, after = rest.partition("\n\n")
    return before + "\n".join(table_lines(read_table(TABLE))) + "\n\n" + after


def main(names: tuple[str, ...] = (), /, seeds: tuple[int, ...] = (), table_only: bool = False) -> None:
    """Run tasks of the scoreboard, and write its table.

    Args:
        names: SCRIPT or SCRIPT/TASK, from scoreboard.toml; none means all
        seeds: in place of each task's own
        table_only: run nothing
    """
    chosen = {name: task for name, task in tasks().items() if not names or {name, name.partition("/")[0]} & set(names)}
    common.require(chosen, f"Choose from: {' '.join(tasks())}")
    if table_only:
        chosen = {}
    for name, task in chosen.items():
        for seed in seeds or task.get("seeds", SEEDS):
            row = measure(name, task, seed)
            print(row, flush=True)
            replace_rows([row], TABLE)
    PAGE.write_text(page_with_table(), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
