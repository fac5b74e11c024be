"""The `folio-rl` command."""

import argparse
import importlib
import importlib.util
import sys
from pathlib import Path

from .loader import PACKAGE, ROOT, SCRIPTS, run

COMMANDS = {  # the folder of each one's module, and what it does
    "copy": ("copying", "Write a script and all that it needs into your project"),
    "data": ("datasets", "Summarise a dataset, and say whether it fits an environment"),
    "record": ("datasets", "Roll out an expert, and save its demonstrations as a dataset"),
    "ogbench": ("datasets", "Regenerate OGBench's play data, with no download"),
    "sweep": ("sweeps", "Run a script over seeds and settings, here or on a cluster"),
    "tune": ("sweeps", "Tune hyperparameters, and evaluate the best on fresh seeds"),
    "report": ("reports", "Make tables and learning curves from finished runs, and compare methods across tasks"),
}


def overview() -> str:
    scripts = "\n".join(f"  {name:18}{line}" for name, line in SCRIPTS.items())
    commands = "\n".join(f"  {name:18}{line}" for name, (_, line) in COMMANDS.items())
    return f"folio-rl SCRIPT [flags]\n{scripts}\n\nfolio-rl COMMAND ...\n{commands}\n\nEach takes --help."


def script_name(text: str) -> str:
    name = text.removesuffix(".py").replace("-", "_")
    if name not in SCRIPTS:
        sys.exit(f"There is no script {text}. Choose from: {', '.join(SCRIPTS)}.")
    return name


def script_or_file(text: str) -> str:
    """One of SCRIPTS, or the whole path of a copy."""
    if text.endswith(".py") and Path(text).is_file():
        if not Path(text).with_name("common").joinpath("run.py").exists():
            sys.exit(f"{text} needs the project's common/ beside it, which `folio-rl copy` writes.")
        return str(Path(text).resolve())

    name = script_name(text)
    if (own := Path(f"{name}.py")).is_file() and own.read_bytes() != (ROOT / own).read_bytes():
        print(f"This is the installed {name}. For your edited copy, write {own}.", file=sys.stderr)
    return name


def parser_for(command: str, description: str | None) -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(f"folio-rl {command}", None, description, formatter_class=layout, allow_abbrev=False)


def main() -> None:
    first, *rest = sys.argv[1:] or ["--help"]
    if first in ("-h", "--help"):
        print(overview())
    elif first == "sweep" and not importlib.util.find_spec("dask_jobqueue"):
        sys.exit('A sweep needs Dask, the extra `sweep`: pip install "dask[distributed]" dask-jobqueue cryptography')
    elif first == "tune" and not all(map(importlib.util.find_spec, ("optuna", "dask_jobqueue"))):
        sys.exit('Tuning needs the extra `tune`: pip install optuna "dask[distributed]" dask-jobqueue cryptography')
    elif first in COMMANDS:
        folder, _ = COMMANDS[first]
        importlib.import_module(f"{PACKAGE}.{folder}.{first}").main(rest)
    else:
        run(script_or_file(first), rest)
