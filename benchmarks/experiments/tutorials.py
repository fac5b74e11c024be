"""Follow the tutorials as they are written, and keep what they print in benchmarks/results/tutorial-NAME.txt.

    python benchmarks/experiments/tutorials.py simulator recording loss    # needs the extras sweep, lerobot and onnx

Each works in runs/benchmarks/tutorial-NAME, which it empties first.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Literal

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

import tyro

from benchmarks.shared import RESULTS, ROOT, RUNS, with_project

PYTHON = shlex.quote(sys.executable)
EDIT = """
import pathlib, sys
file, old, new = sys.argv[1:]
text = pathlib.Path(file).read_text()
assert text.count(old) == 1, old
pathlib.Path(file).write_text(text.replace(old, new))
"""
SHELL_FUNCTIONS = f"""
python() {{ {PYTHON} "$@"; }}
pytest() {{ {PYTHON} -m pytest "$@"; }}
folio-rl() {{ {PYTHON} -m tools "$@"; }}
edit() {{ {PYTHON} -c {shlex.quote(EDIT)} "$@"; }}
"""


def commands(name: str) -> str:
    """A tutorial as one script for bash. It saves each Python block, and applies a diff to the file named before it."""
    page = (ROOT / "docs" / f"tutorial-{name}.md").read_text(encoding="utf-8")
    steps = [SHELL_FUNCTIONS]
    for block in re.finditer(r"^```(sh|python|diff)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        language, text = block.groups()
        if language == "python":
            file = text.split()[1]  # its first line is "# FILE"
            steps.append(f"printf %s {shlex.quote(text)} > {file}")
        elif language == "diff":
            file = re.findall(r"`([\w/]+\.py)`", page[: block.start()])[-1]
            old, new = (line[1:] for line in text.splitlines())
            steps.append(shlex.join(["edit", file, old, new]))
        else:
            steps.append(text)
    return "\n".join(steps)


def follow(script: str, folder: Path) -> str:
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=with_project(), text=True)


def main(names: tuple[Literal["simulator", "recording", "loss"], ...], /) -> None:
    for name in names:
        folder = RUNS / f"tutorial-{name}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        output = follow(commands(name), folder)
        (RESULTS / f"tutorial-{name}.txt").write_text(output, encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
