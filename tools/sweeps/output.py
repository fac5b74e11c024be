"""How far a run has got, from what it prints."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

STARTED = re.compile(r"(?:Starting from|Continuing from|Already finished at) step (\d+) in (.+?)(?:\. Raise .*)?\r?\n")
EVALUATED = re.compile(r"Step (\d+): evaluation")
BAR = re.compile(r"\| (\d+)/(\d+) \[.*step")
ABOUT_THE_RESULT = re.compile(r"(It is past the budget|The result is the stored one).*\n")
PRELUDE = "pvn_supervised"  # with no --init, PVN's later phases train its default run first


class Output:
    """Follows a log as it grows, reading each part once."""

    def __init__(self, path: Path, script: str) -> None:
        self.path = path
        self.script = script
        self.offset = 0
        self.progress: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        """Nothing at first, then `dir`, `step`, `caveats` and `budget`. Past any prelude, it has `begun`."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file.read().splitlines(keepends=True):
                self.take(line.decode(errors="replace"))
                if line.endswith((b"\r", b"\n")):  # otherwise it may still grow
                    self.offset += len(line)
        return self.progress

    def take(self, line: str) -> None:
        if started := STARTED.search(line):
            self.progress = {"dir": started[2], "step": int(started[1]), "caveats": []}
            if self.script == PRELUDE or not Path(started[2]).match(f"runs/{PRELUDE}/*/seed-*"):
                self.progress["begun"] = True
        elif not self.progress:
            return
        elif evaluated := EVALUATED.search(line):
            self.progress["step"] = int(evaluated[1])
        elif bar := BAR.search(line):
            step, total = map(int, bar.groups())
            if self.progress.setdefault("budget", total) == total:  # the first bar after the start is the run's
                self.progress["step"] = max(step, self.progress["step"])
        elif caveat := ABOUT_THE_RESULT.search(line):
            self.progress["caveats"].append(caveat[0].strip())
