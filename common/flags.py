"""The flags that every script shares, and the settings that a run stores."""

import json
import math
import re
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

import tyro

from .errors import UserError, require
from .files import read_checkpoint


class Range(NamedTuple):
    low: float
    high: float
    text: str


Count = Annotated[int, Range(1, sys.maxsize, "at least 1")]
Whole = Annotated[int, Range(0, sys.maxsize, "at least 0")]
Positive = Annotated[float, Range(sys.float_info.min, sys.float_info.max, "finite and above 0")]
NonNegative = Annotated[float, Range(0, sys.float_info.max, "finite and at least 0")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Discount = Annotated[float, Range(0, math.nextafter(1, 0), "at least 0 and below 1")]


@dataclass
class RunArgs:
    env: str = ""  # Gymnasium id; each script has its own default
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"g": 9.81}'
    seed: Whole = 1  # on a CPU, the same seed gives the same weights

    run_dir: Path | None = None  # a run already here is continued; None is runs/SCRIPT/ENV-HASH/seed-N
    overwrite: bool = False  # start afresh, removing the files of the run in that folder
    evaluate: Path | None = None  # score this checkpoint with its stored settings, and train nothing
    video: bool = False  # also write video.mp4, one evaluation episode
    export: bool = False  # also write policy.pt2, which runs with torch alone
    render: bool = False  # show the final evaluation live
    eval_every: Whole = 2000  # steps between evaluations; 0 is only at the end, one environment at a time
    eval_episodes: Count = 20  # episodes per evaluation; episode i resets with seed 1000 + i
    log_every: Count = 100  # steps between logged losses
    checkpoint_every: NonNegative = 60  # seconds between checkpoints
    keep_every: Whole = 0  # steps between numbered copies of the weights; 0 keeps none
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto is cuda where there is one, else cpu
    threads: Count = 1  # torch threads; small networks are quickest on one
    compile: bool = False  # compile the update with torch.compile
    resolved: tyro.conf.Suppress[bool] = False  # the preset or checkpoint has been applied

    def render_modes(self) -> list[str]:
        return ["rgb_array"] * self.video + ["human"] * self.render


A = TypeVar("A", bound=RunArgs)
BOOKKEEPING = {field.name for field in fields(RunArgs)} - {"env", "env_kwargs", "seed"}
BOOKKEEPING |= {"skill", "supervised_device"}  # diayn.py's choice of what to show; pvn_sureal.py's second device

# One idea's flags. The docs use the first, and a script that has any of them takes them all.
SYNONYMS = [
    ("dataset", "demos", "data"),
    ("actor_lr", "policy_lr"),
    ("entropy_bonus", "entropy"),
    ("expert_decay", "oracle_decay"),
    ("batch_length", "window"),
    ("auto_temperature", "autotune"),
    ("tau", "slow_rate"),
]


def script_of(args: RunArgs) -> Path:
    """The file that defines the script's Args, even where a program has subclassed them."""
    script_args = next(cls for cls in type(args).__mro__ if RunArgs in cls.__bases__)
    return Path(getattr(sys.modules.get(script_args.__module__), "__file__", script_args.__module__))


def plain(args: RunArgs) -> dict[str, Any]:
    """Every flag as a JSON value: paths become text, and NumPy's numbers Python's."""
    flags = {name: value for name, value in vars(args).items() if name != "resolved"}
    return json.loads(json.dumps(flags, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x)))


def settings(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that decide what is learned. The others may change while a run is continued."""
    kept = {name: flags[name] for name in flags.keys() - BOOKKEEPING - {"total_timesteps", "preset"}}
    return kept | {"env_kwargs": json.loads(flags["env_kwargs"])}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def inherited(args: RunArgs, presets: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """What --evaluate's checkpoint, or else --preset, puts in place of the defaults."""
    if args.evaluate is None:
        preset = getattr(args, "preset", None)
        return presets[preset] if preset else {}
    stored = read_checkpoint(Path(args.evaluate), script_of(args).stem)["args"]
    names = (stored.keys() & vars(args).keys()) - (BOOKKEEPING - {"eval_episodes"})
    return {name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name] for name in names}


def own_name(name: str, cls: type[RunArgs]) -> str:
    """The field that a script has for this idea."""
    synonyms = next((names for names in SYNONYMS if name in names), ())
    return next((other for other in (name, *synonyms) if hasattr(cls, other)), name)


def parse_args(cls: type[A], argv: list[str] | None = None, **presets: dict[str, Any]) -> A:
    """Parse twice: once to find the preset or checkpoint, and again on top of it, so that given flags win."""

    def respell(match: re.Match[str]) -> str:
        return flag((match[1] or "") + own_name(match[2].replace("-", "_"), cls))

    argv = [re.sub(r"^--(no-)?([\w-]+)(?==|$)", respell, word) for word in (sys.argv[1:] if argv is None else argv)]
    first = tyro.cli(cls, args=argv)
    return tyro.cli(cls, args=argv, default=cls(**inherited(first, presets), resolved=True))


def resolve(args: A, **presets: dict[str, Any]) -> A:
    """Check every range. For Args built in Python, first fill the fields left at their defaults."""
    if not args.resolved:
        defaults = vars(type(args)())
        filled = {name: value for name, value in inherited(args, presets).items() if vars(args)[name] == defaults[name]}
        args = replace(args, **filled, resolved=True)

    for name, hint in get_type_hints(type(args), include_extras=True).items():
        for limit in getattr(hint, "__metadata__", ()):
            if isinstance(limit, Range) and not limit.low <= vars(args)[name] <= limit.high:
                raise UserError(f"{flag(name)} must be {limit.text}, not {vars(args)[name]}.")

    try:
        kwargs = json.loads(args.env_kwargs)
    except (TypeError, ValueError):
        kwargs = None
    require(isinstance(kwargs, dict), f"""--env-kwargs must be JSON text like '{{"g": 9.81}}', not {args.env_kwargs}""")
    return args
