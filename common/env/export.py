"""The exported policy: policy.pt2, policy.json and policy.onnx."""

import copy
import importlib
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import nn
from torch.utils._pytree import tree_leaves_with_path, tree_map

from ..errors import UserError, require, say
from ..files import check_archive, write_atomically, write_json
from .adapter import InOwnSpaces, name_of
from .recorder import Recorder
from .spaces import as_tensors, blank_obs


def export(policy: nn.Module, source: Recorder | gym.Space, folder: Path, step: int, **facts: Any) -> None:
    """`policy` maps an observation and a state to an action and the next state. `facts` go into policy.json.

    Given an environment, the program works in that one's own spaces. Given a space, it takes observations from it.
    """
    facts = {"state_size": 0, "step": step, "action_repeat": 1} | facts
    if isinstance(source, gym.Space):
        return export_policy(policy, as_tensors(blank_obs(source), source), facts, folder)

    facts["action_repeat"] = source.args.env_options().action_repeat
    obs = as_tensors(blank_obs(source.own_space), source.own_space)
    if source.args.frames_as_vector:
        obs = tree_map(lambda x: x.float() if x.ndim > 3 else x, obs)
    if not (source.observations.unchanged and source.own_actions.unchanged):
        policy = adapted = InOwnSpaces(policy, source.observations, source.own_actions, facts)
        facts = adapted.facts
    export_policy(policy, obs, facts, folder)


def export_policy(policy: nn.Module, obs: Any, facts: dict[str, Any], folder: Path) -> None:
    """Write policy.pt2, traced on the example `obs`, and `facts` as policy.json. The live networks are untouched."""
    frozen = copy.deepcopy(policy).cpu().requires_grad_(False)
    archive = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*_flat_weights")  # nn.LSTM and nn.GRU set these, and export correctly
        torch.export.save(torch.export.export(frozen, (obs, torch.zeros(facts["state_size"]))), archive)
    with write_atomically(folder / "policy.pt2") as partial:
        partial.write_bytes(archive.getbuffer())
        write_json(facts, folder / "policy.json")  # only once the program has found room
    say(f"Policy: {folder / 'policy.pt2'}")


def write_onnx(folder: Path) -> None:
    """Translate policy.pt2. It maps obs, or obs.KEY for each part, and state to action and next_state."""
    op = importlib.import_module("onnxscript").opset18

    def hypot(a: Any, b: Any) -> Any:  # torch translates neither of these two
        return op.Sqrt(op.Add(op.Mul(a, a), op.Mul(b, b)))

    def prod(x: Any, axes: list[int]) -> Any:
        return op.ReduceProd(x, op.Constant(value_ints=axes), keepdims=0)

    program = torch.export.load(folder / "policy.pt2")
    (obs, state), _ = program.example_inputs
    action, _ = program.module()(obs, state)

    def names(root: str, value: Any) -> list[str]:
        paths = [path for path, _ in tree_leaves_with_path(value)]
        return [name_of(tuple(getattr(key, "key", getattr(key, "idx", "")) for key in path), root) for path in paths]

    inputs = [*names("obs", obs), "state"]
    outputs = [*names("action", action), "next_state"]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists the operators of packages that are absent
    with warnings.catch_warnings(action="ignore"), write_atomically(folder / "policy.onnx") as partial:
        extras: Any = {torch.ops.aten.hypot.default: hypot, torch.ops.prims.prod.default: prod}
        model = torch.onnx.export(
            program, input_names=inputs, output_names=outputs, custom_translation_table=extras, verbose=False
        )
        assert model is not None
        model.save(partial, external_data=False)
    say(f"Policy: {folder / 'policy.onnx'}")


def load_policy(path: Path, space: gym.Space) -> tuple[nn.Module, dict[str, Any]]:
    """An exported policy that takes observations from `space`, and the facts beside it."""
    facts_path = path.with_suffix(".json")
    for needed in (path, facts_path):
        require(needed.is_file(), f"{needed} is missing. --export writes a policy.pt2 and a policy.json; keep both.")
    try:
        facts = {"action_repeat": 1} | json.loads(facts_path.read_bytes())
        torch.zeros(facts["state_size"])
    except (ValueError, TypeError, KeyError):
        raise UserError(f"{facts_path} is damaged or has no state_size. Export the policy again.") from None
    try:
        check_archive(path)
        program = torch.export.load(path)
    except Exception:
        raise UserError(f"{path} is damaged or not an exported policy. Export it again.") from None

    examples = program.example_inputs[0][0], as_tensors(blank_obs(space), space)
    takes, given = (tree_map(lambda x: str(tuple(x.shape)), example) for example in examples)
    require(takes == given, f"{path} takes observations of shape {takes}, not of shape {given}.")
    return program.module().requires_grad_(False), facts
