"""From --search to the ranges that Optuna draws from, and from a draw to a run's flags."""

import math
import sys
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from optuna import Trial
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from ..loader import parse
from .grid import as_flags, not_settings, split_values

FORMS = "FLAG=LOW:HIGH, FLAG=LOW:HIGH:log or FLAG=A,B"
DIGITS = 6  # of a drawn number, as a run gets it


def number_type(hint: Any) -> type | None:
    """int or float, also where it has limits or may be None."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        return number_type(next(inner for inner in get_args(hint) if inner is not NoneType))
    return hint if hint in (int, float) else None


def read_range(search: str, text: str, kind: type) -> BaseDistribution:
    try:
        low, high = map(float, text.removesuffix(":log").split(":"))
    except ValueError:
        sys.exit(f"--search {search} should be {FORMS}.")
    log = text.endswith(":log")
    if not -math.inf < low < high < math.inf:
        sys.exit(f"--search {search} needs two finite ends, the lower one first.")
    if log and low <= 0:
        sys.exit(f"--search {search} is on a log scale, so it must begin above 0.")
    if kind is int and (low % 1 or high % 1):
        sys.exit(f"--search {search} needs whole numbers.")
    return IntDistribution(int(low), int(high), log=log) if kind is int else FloatDistribution(low, high, log=log)


class Space:
    """The ranges by their flags' names, such as actor-lr. Choices stay text."""

    def __init__(self, script: str, searches: list[str], flags: list[str]) -> None:
        self.script = script
        self.start = parse(script, flags)
        self.ranges: dict[str, BaseDistribution] = {}
        self.at_start: dict[str, Any] = {}  # the starting values, where they lie in their ranges
        for search in searches:
            self.add(search, flags)

    def add(self, search: str, flags: list[str]) -> None:
        given, equals, text = search.partition("=")
        field = given.lstrip("-").replace("-", "_")
        name = field.replace("_", "-")
        if not equals or field not in vars(self.start):
            sys.exit(f"--search {search} should be {FORMS}, for a flag that the script's --help lists.")
        if field in not_settings(self.start) | {"seed", "env"}:
            sys.exit(f"--search cannot vary {name}, which is no setting of the algorithm. Give it once, after --.")
        if name in self.ranges:
            sys.exit(f"--search has {name} twice. Give it one range.")

        kind = number_type(get_type_hints(type(self.start))[field])
        now = vars(self.start)[field]
        if kind and ":" in text:
            self.ranges[name] = limits = read_range(search, text, kind)
            values = [vars(limits)["low"], vars(limits)["high"]]
            if now is not None and values[0] <= now <= values[1]:
                self.at_start[name] = now
        else:
            values = split_values(text)
            if len(values) < 2 and ":" in text:
                sys.exit(f"--search {search} takes choices, as FLAG=A,B, and no range.")
            if len(values) < 2:
                sys.exit(f"--search {search} should be {FORMS}.")
            self.ranges[name] = CategoricalDistribution(values)

        for value in values:  # the script refuses what is out of its own limits now, and not in the tenth trial
            args = parse(self.script, flags + self.flags({name: value}))
            if vars(args)[field] == now:
                self.at_start.setdefault(name, value)

    def draw(self, trial: Trial) -> dict[str, Any]:
        """A trial that has its values already keeps them."""
        for name, limits in self.ranges.items():
            if isinstance(limits, IntDistribution):
                trial.suggest_int(name, limits.low, limits.high, log=limits.log)
            elif isinstance(limits, FloatDistribution):
                trial.suggest_float(name, limits.low, limits.high, log=limits.log)
            elif isinstance(limits, CategoricalDistribution):
                trial.suggest_categorical(name, limits.choices)
        return trial.params

    def texts(self, values: dict[str, Any]) -> dict[str, str]:
        """Numbers are rounded, unless that takes them out of their range."""

        def text(value: Any, limits: BaseDistribution) -> str:
            if not isinstance(limits, FloatDistribution):
                return str(value)
            return str(min(max(float(f"{value:.{DIGITS}g}"), limits.low), limits.high))

        return {name: text(values[name], limits) for name, limits in self.ranges.items() if name in values}

    def flags(self, values: dict[str, Any]) -> list[str]:
        flags = []
        for name, text in self.texts(values).items():
            flags += as_flags("--search", name, text, vars(self.start)[name.replace("-", "_")])
        return flags
