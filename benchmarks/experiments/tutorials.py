"""Follow the tutorials as they are written, and keep what they print in benchmarks/results/tutorial-NAME.txt.

    python benchmarks/experiments/tutorials.py simulator recording loss    # needs the extras sweep and onnx

Each works in runs/benchmarks/tutorial-NAME, which it empties first.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from run import RESULTS, ROOT

PYTHON = shlex.quote(sys.executable)
TOOLS = f"""
python() {{ {PYTHON} "$@"; }}
pytest() {{ {PYTHON} -m pytest "$@"; }}
folio-rl() {{ {PYTHON} -m tools "$@"; }}
edit() {{ python -c 'import pathlib, sys; p, old, new = sys.argv[1:]; p = pathlib.Path(p); text = p.read_text()
assert text.count(old) == 1, old; p.write_text(text.replace(old, new))' "$@"; }}
"""


def commands(name: str) -> str:
    """A tutorial as one script for bash. It saves each Python block, and applies a diff to the file named before it."""
    page, steps = (ROOT / "docs" / f"tutorial-{name}.md").read_text(encoding="utf-8"), [TOOLS]
    for block in re.finditer(r"^```(sh|python|diff)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        language, text = block.groups()
        if language == "python":
            steps.append(f"printf %s {shlex.quote(text)} > {text.split()[1]}")
        elif language == "diff":
            file = re.findall(r"`([\w/]+\.py)`", page[: block.start()])[-1]
            steps.append(shlex.join(["edit", file, *(line[1:] for line in text.splitlines())]))
        else:
            steps.append(text)
    return "\n".join(steps)


def follow(script: str, folder: Path) -> str:
    paths = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.check_output(["bash", "-ec", script], cwd=folder, env=paths, text=True)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        script, folder = commands(name), Path("runs", "benchmarks", f"tutorial-{name}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (RESULTS / f"tutorial-{name}.txt").write_text(follow(script, folder), encoding="utf-8")
