"""From a command line or an Args to a run's settings.

Each layer overrides the one before: the script's defaults, a preset, the defaults fitted to those, the user's flags.
A run that is resumed or evaluated has its stored settings in place of the first three. A FromTask setting that only the
first layer names stays undecided until the task is open, for `Run.choose`.
"""

import argparse
import copy
import json
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro

from .checkpoints import read_checkpoint
from .errors import UserError, require
from .flags import FROM_TASK, PER_COMMAND, Range, RunArgs, flag, plain, script_of

A = TypeVar("A", bound=RunArgs)
Values = dict[str, Any]


def parse_args(cls: type[A], argv: list[str] | None = None, **presets: Values) -> A:
    argv = sys.argv[1:] if argv is None else argv
    args = tyro.cli(cls, args=joined_repeats(argv, cls.REPEATABLE))
    typed = {word.partition("=")[0].replace("_", "-") for word in argv}
    args.named = {field.name for field in fields(args) if {flag(field.name), flag(f"no_{field.name}")} & typed}
    return resolve(args, **presets)


def joined_repeats(argv: list[str], names: tuple[str, ...]) -> list[str]:
    """`--a 1 --a 2` as `--a 1 2`, for those names. tyro would keep only the last."""
    for name in names:
        spellings = {flag(name), f"--{name}"}
        if sum(word.partition("=")[0] in spellings for word in argv) > 1:
            parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
            parser.add_argument(*spellings, dest="values", nargs="*", action="extend")
            found, others = parser.parse_known_args(argv)
            argv = [*others, flag(name), *found.values]
    return argv


def resolve(args: A, **presets: Values) -> A:
    """A copy with plain, checked values, in which the fields that the user left alone are filled in."""
    defaults = vars(type(args)())
    given = args.named
    args = with_checked_values(replace(args))  # its __post_init__ also sees what was assigned since
    if args.resolved:
        return args
    given = given | {name for name, value in vars(args).items() if value != defaults[name]}

    def filled(values: Values) -> A:
        left_alone = {name: value for name, value in values.items() if name in defaults and name not in given}
        return with_checked_values(replace(args, **left_alone))

    if args.evaluate:
        args = filled(stored_settings(args.evaluate, args))
    elif args.run_dir and (args.run_dir / "last.pt").exists() and not args.overwrite:
        stored = stored_settings(args.run_dir / "last.pt", args)
        args = filled(stored)
        if json.loads(args.env_kwargs).items() <= json.loads(stored["env_kwargs"]).items():
            args.env_kwargs = stored["env_kwargs"]  # to which a data set may have added its own
    else:
        preset = vars(args).get("preset")
        require(preset in (None, *presets), f"--preset must be one of {', '.join(presets)}, not {preset!r}.")
        preset_values = presets[preset] if preset else {}
        args = filled(preset_values)
        fitted_values = args.fitted_defaults()
        fitted = filled(fitted_values)
        decided = {*given, *preset_values, *fitted_values}
        fitted.undecided = tuple(name for name in from_task(type(args)) if name not in decided)
        if hasattr(args, "total_timesteps"):
            endless = filled(replace(args, total_timesteps=sys.maxsize).fitted_defaults())  # type: ignore[call-arg]
            fitted.unshortened = tuple(pair for pair in vars(endless).items() if pair not in vars(fitted).items())
        args = fitted
    return replace(args, resolved=True)


def from_task(cls: type[RunArgs]) -> list[str]:
    hints = get_type_hints(cls, include_extras=True)
    return [field.name for field in fields(cls) if FROM_TASK in getattr(hints[field.name], "__metadata__", ())]


def stored_settings(path: Path, args: RunArgs) -> Values:
    flags = read_checkpoint(path, script_of(args).stem)["args"]
    return {name: value for name, value in flags.items() if name not in PER_COMMAND}


def as_trained(path: Path | None, *names: str, scripts: tuple[str, ...] = ()) -> Values:
    """For `fitted_defaults`: settings on which the weights of --init depend, as its run had them.

    With `scripts`, only a run of one of those has settings that mean the same.
    """
    if path is None:
        return {}
    saved = read_checkpoint(path.expanduser())
    if scripts and saved["script"] not in scripts:
        return {}
    return {name: saved["args"][name] for name in names if name in saved["args"]}


def require_as_trained(args: RunArgs, path: Path | None, *names: str, **alike: str) -> None:
    """Flags that must be those of the checkpoint `path`, as its weights depend on them. `alike` pairs equal choices."""
    if path is None:
        return
    stored = read_checkpoint(path.expanduser())["args"]
    now = plain(args)
    for name in filter(stored.__contains__, names):
        then, given = (alike.get(str(flags[name]), flags[name]) for flags in (stored, now))
        require(then == given, f"{path} was trained with {flag(name)} {stored[name]}, not {now[name]}. Keep it.")


def with_checked_values(args: A) -> A:
    require(isinstance(args.env, str), f"--env must be text, an id or module:Class, not {args.env!r}.")
    check_env_kwargs(args.env_kwargs)
    hints = get_type_hints(type(args), include_extras=True)
    values = {field.name: checked(vars(args)[field.name], hints[field.name], field.name) for field in fields(args)}
    values["export"] = values["export"] or values["onnx"]
    return replace(args, **values)


def checked(value: Any, hint: Any, name: str) -> Any:
    """As the command line would give it. NumPy's values become Python's, a list a tuple, and 1e4 an int."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    kind = get_origin(hint)
    inner = get_args(hint)

    if kind is Annotated:
        value = checked(value, inner[0], name)
        for limit in (limit for limit in inner if isinstance(limit, Range)):
            require(limit.low <= value <= limit.high, f"{flag(name)} must be {limit.text}, not {value}.")
    elif kind in (Union, UnionType) and len(inner) == 2 and inner[1] is NoneType:
        return None if value is None or value == "" else checked(value, inner[0], name)
    elif kind is Literal:
        require(value in inner, f"{flag(name)} must be one of {', '.join(map(str, inner))}, not {value!r}.")
    elif kind is tuple and inner[-1] is ...:
        require(isinstance(value, list | tuple | range), f"{flag(name)} takes a tuple, not {value!r}.")
        return tuple(checked(entry, inner[0], name) for entry in value)
    elif hint in (str, Path):
        value = "" if value is None else value
        require(isinstance(value, str | Path), f"{flag(name)} must be text, not {value!r}.")
        return hint(value)
    elif hint in (bool, int, float):
        fits = isinstance(value, int | float) and (hint is float or (value % 1 == 0 and hint(value) == value))
        wanted = {bool: "True or False", int: "a whole number", float: "a number"}[hint]
        require(fits, f"{flag(name)} must be {wanted}, not {value!r}.")
        return hint(value)
    return value


def check_env_kwargs(text: Any) -> None:
    problem = f"""--env-kwargs must be JSON text like '{{"g": 9.81}}', not {text!s:.200}"""
    try:
        kwargs = copy.deepcopy(json.loads(text))  # as gym.make will, which fails if it is nested too deeply
    except (TypeError, ValueError, RecursionError):
        raise UserError(problem) from None
    require(isinstance(kwargs, dict), problem)
