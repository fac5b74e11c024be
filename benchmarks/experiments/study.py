"""Run the commands of the study in docs/experiments.md, and keep its figures and its rows of results.

    python benchmarks/experiments/study.py    # needs the extras tune and onnx; writes benchmarks/results/study-*.csv

It works in runs/benchmarks/study, with one worker, and resumes if it is stopped.
"""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from run import RESULTS, ROOT, write_rows

FOLDER = Path("runs", "benchmarks", "study")


def commands() -> str:
    """Those of the numbered sections, as one script for bash."""
    sections = re.findall(r"^## \d\. .*?(?=^## )", (ROOT / "docs" / "experiments.md").read_text(), re.M | re.S)
    blocks = "".join(re.findall(r"```sh\n(.*?)```", "".join(sections), re.S))
    on_one_worker = re.sub(r"folio-rl (tune|sweep) \w+", r"\g<0> --workers 1", blocks)
    return on_one_worker.replace("folio-rl ", f"{shlex.quote(sys.executable)} -m tools ")


def main() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    subprocess.run(["bash", "-ec", commands()], cwd=FOLDER, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)

    trials = csv.DictReader((FOLDER / "runs/tune/ppo/trials.csv").read_text().splitlines())
    write_rows([{key: row[key] for key in row if key != "folder"} for row in trials], RESULTS / "study-trials.csv")
    shutil.copy(FOLDER / "runs/tune/ppo/final.csv", RESULTS / "study-tuned.csv")

    rows = []
    for path in FOLDER.glob("runs/gail/*/*/result.json"):
        flags = json.loads(path.with_name("args.json").read_text()) | json.loads(path.read_text())
        rows.append(
            {key: flags[key] for key in ("env", "algo", "seed")} | {"return_mean": round(flags["return_mean"], 3)}
        )
    write_rows(sorted(rows, key=lambda row: list(row.values())), RESULTS / "study-sweep.csv")
    for name in ("steps", "aggregate", "profile"):
        shutil.copy(FOLDER / "figures" / f"{name}.png", ROOT / "docs" / "images" / f"study-{name}.png")


if __name__ == "__main__":
    main()
