"""The flags that every script shares, and the settings that a run stores."""

import copy
import json
import math
import re
import sys
from dataclasses import KW_ONLY, dataclass, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import tyro

from .errors import UserError, require
from .files import read_checkpoint


class Range(NamedTuple):
    low: float
    high: float
    text: str


Count = Annotated[int, Range(1, sys.maxsize, "at least 1")]
Whole = Annotated[int, Range(0, sys.maxsize, "at least 0")]
Size = Annotated[int, Range(1, 65_536, "at least 1 and at most 65,536")]  # of a network
SizeOr0 = Annotated[int, Range(0, 65_536, "at least 0 and at most 65,536")]
Positive = Annotated[float, Range(sys.float_info.min, sys.float_info.max, "finite and above 0")]
NonNegative = Annotated[float, Range(0, sys.float_info.max, "finite and at least 0")]
Fraction = Annotated[float, Range(0, 1, "between 0 and 1")]
Discount = Annotated[float, Range(0, math.nextafter(1, 0), "at least 0 and below 1")]


@dataclass
class RunArgs:
    env: str = ""  # Gymnasium id; each script has its own default
    env_kwargs: str = "{}"  # JSON passed to gym.make, such as '{"g": 9.81}'
    seed: Whole = 1  # random seed; on a CPU, the same seed gives the same weights

    run_dir: Path | None = None  # a run already here is resumed; None is runs/SCRIPT/ENV-HASH/seed-N
    overwrite: bool = False  # start afresh, removing the files of the run in that folder
    evaluate: Path | None = None  # evaluate this checkpoint with its stored settings, without training
    video: bool = False  # also record one evaluation episode as video.mp4
    export: bool = False  # also export the policy as policy.pt2, which runs with torch alone
    render: bool = False  # show the final evaluation live
    eval_every: Whole = 2000  # steps between evaluations; 0 is only at the end, with at most --num-envs open
    eval_episodes: Count = 20  # episodes per evaluation; episode i resets with seed 1000 + i
    log_every: Count = 100  # steps between logged losses
    checkpoint_every: NonNegative = 60  # seconds between checkpoints
    keep_every: Whole = 0  # steps between numbered checkpoints of the weights; 0 keeps none
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto is cuda where there is one, else cpu
    threads: Count = 1  # CPU threads for torch; small networks are quickest on one
    compile: bool = False  # compile the update with torch.compile
    resolved: tyro.conf.Suppress[bool] = False  # the preset or checkpoint has been applied

    _: KW_ONLY
    num_envs: Annotated[int, Range(1, 1024, "at least 1 and at most 1,024")] = 1  # parallel environments
    env_processes: bool = False  # one subprocess per environment; faster if a step takes over a millisecond
    eval_envs: Whole = 0  # parallel evaluation episodes; 0 is 32, or --num-envs with --env-processes or --eval-every 0
    wrappers: tuple[str, ...] = ()  # Gymnasium wrappers, in order: module:Class or 'module:Class(key=literal, ...)'
    log_info: tuple[str, ...] = ()  # keys of an episode's last info, to log and to average into the result
    onnx: bool = False  # --export, and also write policy.onnx
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "folio-rl"  # the W&B project
    wandb_entity: str = ""  # the W&B team; by default your own
    eval_max_steps: Whole = 200_000  # step limit of an evaluation episode; 0 is its own time limit, or else 10,000
    eval_sampled: bool = False  # evaluate and export the stochastic policy, which acts as it does in training
    rules: tyro.conf.Suppress[int] = 2  # for reading spaces and data; a run keeps those that it began with

    # A run that has one of these values, or predates the flag, keeps it when the flag is left at its default.
    FORMER: ClassVar[dict[str, Any]] = {"eval_max_steps": 0, "rules": 1}

    def render_modes(self) -> list[str]:
        return ["rgb_array"] * self.video + ["human"] * self.render


A = TypeVar("A", bound=RunArgs)
BOOKKEEPING = {field.name for field in fields(RunArgs)} - {"env", "env_kwargs", "wrappers", "num_envs", "seed"}
BOOKKEEPING |= {"skill", "supervised_device"}  # diayn.py's choice of what to show; pvn_sureal.py's second device
SCORING = ("eval_episodes", "eval_max_steps", "eval_sampled", "log_info")  # these decide what a result means
OPENING = ("eval_every", "eval_envs", "env_processes")  # these decide how many copies a simulator must allow
MAX_KWARGS, MAX_NESTING = 1_000_000, 32  # characters and levels of --env-kwargs

# Aliases of one flag. The docs use the first, and a script that has any of them takes them all.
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
    """The flags that decide what is learned. The others may change when a run is resumed."""
    kept = {name: flags[name] for name in flags.keys() - BOOKKEEPING - {"total_timesteps", "preset"}}
    return {"wrappers": [], "num_envs": 1, "init": None} | kept | {"env_kwargs": json.loads(flags["env_kwargs"])}


def stored_flags(saved: dict[str, Any], args: RunArgs) -> dict[str, Any]:
    """A checkpoint's flags. One that was added since has the value that gives the old behaviour."""
    return plain(type(args)()) | args.FORMER | saved["args"]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def inherited(args: RunArgs, presets: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """What --evaluate's checkpoint, or else --preset, puts in place of the defaults."""
    if args.evaluate is None:
        preset = getattr(args, "preset", None)
        require(preset in (None, *presets), f"--preset must be one of {', '.join(presets)}, not {preset!r}.")
        return presets[preset] if preset else {}
    stored = args.FORMER | read_checkpoint(Path(args.evaluate), script_of(args).stem)["args"]
    names = (stored.keys() & vars(args).keys()) - (BOOKKEEPING - {*SCORING, *OPENING, "rules"})
    names -= {"init"} if getattr(type(args), "init", None) is None else set()  # the weights are the checkpoint's
    return {name: tuple(stored[name]) if isinstance(stored[name], list) else stored[name] for name in names}


def require_as_trained(args: RunArgs, *names: str, **alike: str) -> None:
    """Flags that --evaluate and --init cannot change, as the weights depend on them. `alike` pairs equal choices."""
    if path := args.evaluate or getattr(args, "init", None):
        stored, now = read_checkpoint(Path(path).expanduser(), None)["args"], plain(args)
        for name in filter(stored.__contains__, names):
            then, given = (alike.get(str(flags[name]), flags[name]) for flags in (stored, now))
            require(then == given, f"{path} was trained with {flag(name)} {stored[name]}, not {now[name]}. Keep it.")


def own_name(name: str, cls: type[RunArgs]) -> str:
    """The field that a script has for this flag or its aliases."""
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
    """Plain, checked values. Fields left at their defaults are filled from a preset, a checkpoint or an older run."""
    args, defaults = copy.copy(args), vars(type(args)())
    require(isinstance(args.env, str), f"--env must be text, an id or module:Class, not {args.env!r}.")
    check_env_kwargs(args.env_kwargs)

    def check_types() -> None:
        hints = get_type_hints(type(args), include_extras=True)
        vars(args).update(
            {field.name: checked(vars(args)[field.name], hints[field.name], field.name) for field in fields(args)}
        )

    def fill(values: dict[str, Any]) -> None:
        vars(args).update({name: value for name, value in values.items() if vars(args)[name] == defaults[name]})

    check_types()
    if not args.resolved:
        fill(inherited(args, presets) | {"resolved": True})
    if args.run_dir and not (args.evaluate or args.overwrite) and (args.run_dir / "last.pt").exists():
        stored = stored_flags(read_checkpoint(args.run_dir / "last.pt", script_of(args).stem), args)
        fill({name: value for name, value in args.FORMER.items() if stored[name] == value})

    check_types()
    check_env_kwargs(args.env_kwargs)
    args.export = args.export or args.onnx
    return args


def checked(value: Any, hint: Any, name: str) -> Any:
    """As the command line would give it. NumPy's values become Python's, a list a tuple, and 1e4 an int."""
    value, kind, inner = value.tolist() if hasattr(value, "tolist") else value, get_origin(hint), get_args(hint)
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
    problem = f"--env-kwargs may have {MAX_KWARGS:,} characters and {MAX_NESTING} levels. Pass a file's name instead."
    try:
        require(len(text) <= MAX_KWARGS, problem)
        level = [json.loads(text)]
    except RecursionError:
        raise UserError(problem) from None
    except (TypeError, ValueError):
        level = [None]
    require(isinstance(level[0], dict), f"""--env-kwargs must be JSON text like '{{"g": 9.81}}', not {text!s:.200}""")

    for _ in range(MAX_NESTING):
        inside = (x for outer in level for x in (outer.values() if isinstance(outer, dict) else outer))
        level = [x for x in inside if isinstance(x, dict | list)]
    require(not level, problem)
