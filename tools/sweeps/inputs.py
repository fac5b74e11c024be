"""The code and the data that decide a search's scores."""

import hashlib
import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from optuna.distributions import CategoricalDistribution

from ..loader import load, parse, with_its_common
from .search_space import Space

DATA_FLAGS = ("dataset", "demos", "data")  # these may name a folder; copies from earlier versions have the last two


def modules(args: Any) -> Iterator[Path]:
    """Those of the environment, its wrappers and the expert."""
    specs = [args.env, *getattr(args, "wrappers", ()), getattr(args, "expert", "")]
    with suppress(Exception):  # the first trial will name the mistake
        module, _, name = args.env.partition(":")
        importlib.import_module(module)
        specs.append(gym.spec(name).entry_point)  # as text, it names a module that nothing imports
    for spec in specs:
        if isinstance(spec, str) and ":" in spec:
            yield from load("common").sources.files_along(spec.partition(":")[0], Path.cwd())


def files_in(folder: Path, outputs: list[Path]) -> Iterator[Path]:
    """Without hidden folders such as .cache, and without what the search itself writes."""
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parent.parts)
        is_output = any(path.is_relative_to(output) for output in outputs if not folder.is_relative_to(output))
        if not (is_hidden or is_output):
            yield path


def data_files(args: Any, outputs: list[Path]) -> Iterator[Path]:
    """The files that settings name, and those in a dataset's folder."""
    flags = load("common").flags
    for name, setting in sorted(flags.settings(vars(args)).items()):
        for value in setting if name in DATA_FLAGS and isinstance(setting, tuple) else [setting]:
            if value and isinstance(value, str | Path):
                with suppress(OSError, RuntimeError):  # it cannot be a path
                    yield from files_named(value, name in DATA_FLAGS, outputs)


def files_named(value: str | Path, is_dataset: bool, outputs: list[Path]) -> Iterator[Path]:
    path = Path(value).expanduser().resolve()
    if path.is_file():
        yield path
    elif is_dataset and path.is_dir():
        yield from files_in(path, outputs)
    elif is_dataset:  # perhaps a Minari id
        minari = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
        yield from files_in(minari / value, outputs)


def digest(space: Space, flags: list[str], outputs: list[Path]) -> str:
    """Of the script, of what the flags and each choice of --search name, and of the modules that those import."""
    variants = [space.start]
    for name, limits in space.ranges.items():
        if isinstance(limits, CategoricalDistribution):
            variants += [parse(space.script, flags + space.flags({name: choice})) for choice in limits.choices]

    sys.path.append(str(Path.cwd()))  # as a run does, to find the user's modules
    script, _ = with_its_common(space.script)
    files = [Path(script.__file__)]
    for args in variants:
        files += modules(args)
        files += data_files(args, [output.resolve() for output in outputs])

    sources = load("common").sources
    digests = map(sources.digest_of, sources.with_own_imports(files))
    return hashlib.sha256("".join(digests).encode()).hexdigest()
