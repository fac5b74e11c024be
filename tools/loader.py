"""Importing the scripts, unchanged, as modules of this package, so that none of them takes a top-level name."""

import builtins
import importlib
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

PACKAGE, HERE = __name__.rpartition(".")[0], Path(__file__).resolve().parent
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
    "pvn_supervised": "Teach a drone to follow written instructions",
    "pvn_dagger": "Then teach it to recover from its own mistakes",
    "pvn_bidomain": "Then transfer it to another visual domain",
    "pvn_sureal": "Then improve its flying by reinforcement learning",
}
OWN: set[str] = set()  # the modules that this process takes from a copy


def load(name: str) -> Any:
    """A script, `common`, or one of its modules."""
    return importlib.import_module(name if name.partition(".")[0] in OWN else f"{PACKAGE}.{name}")


def find(script: str) -> str:
    """The name to `load`, of one of SCRIPTS or of the user's own file, which then imports as under `python FILE`."""
    if script in SCRIPTS:
        return script
    sys.path.insert(0, str(Path(script).parent))
    OWN.update({Path(script).stem, "common"})
    return Path(script).stem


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


def parse(name: str, argv: list[str]) -> Any:
    """A script's Args, as its own last line reads them."""
    script = load(name)
    presets = getattr(script, "PRESETS", {"paper": getattr(script, "PAPER", {})})
    return load("common").parse_args(script.Args, argv, **presets)
