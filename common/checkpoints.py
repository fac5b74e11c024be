"""A checkpoint's contents: an agent's weights, and the settings that they were trained under."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .errors import UserError, require
from .files import load
from .migrations import FORMAT, upgrade_checkpoint

OWN = ""  # among the networks, the name for the parameters and buffers that lie directly on the agent


def read_checkpoint(path: Path, script: str | None = None) -> dict[str, Any]:
    """In today's format, whichever release wrote it. With `script`, one that another script wrote is refused."""
    saved = load(path)
    ours = isinstance(saved, dict) and {"format", "script", "args", "networks"} <= saved.keys()
    require(ours, f"{path} is not a checkpoint of a run. Name a last.pt, best.pt or step-N.pt.")
    require(saved["format"] <= FORMAT, f"{path} has format {saved['format']}, newer than this code. Update it.")
    require(script in (None, saved["script"]), f"{path} was written by {saved['script']}.py. Open it with that script.")
    return upgrade_checkpoint(saved)


def networks_of(agent: nn.Module) -> dict[str, dict[str, Tensor]]:
    """A state dict for each child of the agent, and one for its own tensors if it has any."""
    networks = {name: dict(child.state_dict()) for name, child in agent.named_children()}
    if own := {name: tensor for name, tensor in agent.state_dict().items() if "." not in name}:
        networks[OWN] = own
    return networks


def load_weights(agent: nn.Module, path: Path) -> dict[str, Any]:
    """Fill the agent from a checkpoint, which may hold other networks too. Returns the checkpoint."""
    saved = read_checkpoint(path)
    try:
        for name, tensors in networks_of(agent).items():
            if name == OWN:
                agent.load_state_dict({key: saved["networks"][OWN][key] for key in tensors}, strict=False)
            else:
                agent.get_submodule(name).load_state_dict(saved["networks"][name])
    except (KeyError, RuntimeError) as error:
        detail = str(error).splitlines()[-1].strip()[:200]
        raise UserError(f"{path} does not fit: use the environment and sizes of its run.\n{detail}") from None
    return saved
