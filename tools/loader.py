"""Importing the scripts, unchanged, as modules of this package, so that none of them takes a top-level name."""

import builtins
import importlib
import runpy
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE = __name__.rpartition(".")[0]
HERE = Path(__file__).resolve().parent
ROOT = HERE / "scripts" if (HERE / "scripts").is_dir() else HERE.parent  # in a wheel, or in a clone

SCRIPTS = {
    "dreamer": "Model-based RL with a world model and an actor, also from images",
    "planet": "The same model with no actor: model-predictive control (MPC)",
    "dreamer_v3": "Dreamer with discrete latents and self-scaling losses",
    "dreamer_v3_nature": "DreamerV3 exactly as its authors' code has it, to compare with published scores",
    "tdmpc2": "Continuous control by planning in a latent model that has no decoder",
    "dagger": "Imitate an expert that you can query",
    "ctdagger": "The same for a swarm, with a convex policy that adapts in flight",
    "gail": "Imitate demonstrations, given a simulator; also behaviour cloning and PPO",
    "diffusion_policy": "Imitate multimodal demonstrations, with no simulator",
    "sac_rnn": "Off-policy RL for partially observable tasks (POMDPs)",
    "diayn": "Unsupervised skill discovery, with no reward",
    "diffusion_critic": "Offline RL from a fixed dataset with rewards",
    "rlpd": "Off-policy RL that starts from a recording and takes corrections; also plain SAC",
    "fql": "Offline RL with a flow model and action chunks, and then online",
    "pvn_supervised": "Teach a drone to follow written instructions",
    "pvn_dagger": "Then teach it to recover from its own mistakes",
    "pvn_bidomain": "Then transfer it to another visual domain",
    "pvn_sureal": "Then improve its flying by reinforcement learning",
}


def load(name: str) -> Any:
    """One of SCRIPTS, this package's `common`, or one of its modules."""
    return importlib.import_module(f"{PACKAGE}.{name}")


def import_beside(name: str, scope: Any = None, local: Any = None, names: Any = (), level: int = 0) -> Any:
    """A script's own `import`. To any other module, `common` still means the user's."""
    top = name.partition(".")[0]
    if level == 0 and top in ("common", *SCRIPTS):
        module = builtins.__import__(load(name).__name__, fromlist=names)  # `names` may be modules not yet imported
        return module if names else load(top)
    return builtins.__import__(name, scope, local, names, level)


class ScriptLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_beside}
        super().exec_module(module)


class ScriptFinder:
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.rpartition(".")
        if package != PACKAGE or name not in ("common", *SCRIPTS):
            return None
        if name == "common":
            return spec_from_file_location(fullname, ROOT / "common" / "__init__.py")
        return spec_from_file_location(fullname, loader=ScriptLoader(fullname, str(ROOT / f"{name}.py")))


def with_its_common(script: str) -> tuple[Any, Any]:
    """The module of one of SCRIPTS, or of the copy at that path, and the `common` that it imports."""
    if script in SCRIPTS:
        return load(script), load("common")
    path = Path(script)
    if str(path.parent) not in sys.path[:1]:
        sys.path.insert(0, str(path.parent))  # as under `python FILE`
    return importlib.import_module(path.stem), importlib.import_module("common")


def parse(script: str, argv: list[str]) -> Any:
    """A script's checked Args, as its own last line reads them. Every version of `common` has these two functions."""
    module, common = with_its_common(script)
    presets = getattr(module, "PRESETS", {"paper": getattr(module, "PAPER", {})})
    return common.resolve(common.parse_args(module.Args, argv, **presets))


def run(script: str, argv: list[str]) -> None:
    """As `python SCRIPT.py ARGV` would."""
    if script in SCRIPTS:
        sys.argv = [f"folio-rl {script}", *argv]  # for --help
        load(script).train(parse(script, argv))
    else:
        sys.argv = [script, *argv]
        sys.path.insert(0, str(Path(script).parent))
        runpy.run_path(script, run_name="__main__")
