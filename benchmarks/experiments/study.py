"""Run the commands of the study in docs/experiments.md, and keep its figures and its rows of results.

    python benchmarks/experiments/study.py    # needs the extras tune and onnx; writes benchmarks/results/study-*.csv

It works in runs/benchmarks/study, with one worker, and resumes if it is stopped.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from benchmarks.shared import IMAGES, RESULTS, ROOT, RUNS, read_table, with_project, write_table

FOLDER = RUNS / "study"


def commands() -> str:
    """Those of the numbered sections, as one script for bash."""
    page = (ROOT / "docs" / "experiments.md").read_text(encoding="utf-8")
    sections = re.findall(r"^## \d\. .*?(?=^## )", page, re.MULTILINE | re.DOTALL)
    blocks = re.findall(r"```sh\n(.*?)```", "".join(sections), re.DOTALL)
    on_one_worker = re.sub(r"folio-rl (tune|sweep) \w+", r"\g<0> --workers 1", "".join(blocks))
    return on_one_worker.replace("folio-rl ", f"{shlex.quote(sys.executable)} -m tools ")


def keep_search() -> None:
    trials = read_table(FOLDER / "runs/tune/ppo/trials.csv")
    for trial in trials:
        del trial["folder"]
    write_table(trials, RESULTS / "study-trials.csv")
    write_table(read_table(FOLDER / "runs/tune/ppo/final.csv"), RESULTS / "study-tuned.csv")


def keep_sweep() -> None:
    rows = []
    for path in FOLDER.glob("runs/gail/*/*/result.json"):
        args = json.loads(path.with_name("args.json").read_text(encoding="utf-8"))
        result = json.loads(path.read_text(encoding="utf-8"))
        row = {name: args[name] for name in ("env", "algo", "seed")}
        rows.append(row | {"return_mean": round(result["return_mean"], 3)})
    rows.sort(key=lambda row: list(row.values()))
    write_table(rows, RESULTS / "study-sweep.csv")


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run(["bash", "-ec", commands()], cwd=FOLDER, env=with_project(), check=True)
    keep_search()
    keep_sweep()
    for name in ("steps", "aggregate", "profile"):
        shutil.copy(FOLDER / "figures" / f"{name}.png", IMAGES / f"study-{name}.png")


if __name__ == "__main__":
    main()
