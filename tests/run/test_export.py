"""What policy.json says of an export, and what an export does with a number that is not finite."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scripts import DIFFUSION_POLICY, GAIL, ROOT, SFBC, only
from torch import nn

import common


class Arm(nn.Module):
    """Its clip and its choice would both hide a wild number."""

    def forward(self, obs, state):
        return {"move": (obs["joints"] + state).clamp(-1, 1), "tool": obs["joints"].argmax()}, state


class Square(nn.Module):
    def forward(self, obs, state):
        return obs * obs, state


def export_arm(**facts):
    obs = {"camera": torch.zeros(2, 2, dtype=torch.uint8), "joints": torch.ones(2)}
    common.export_policy(Arm(), obs, {"state_size": 2} | facts, Path())
    return obs


def in_torch():
    return torch.export.load("policy.pt2").module()


def in_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    common.env.export.write_onnx(Path())
    session = onnxruntime.InferenceSession("policy.onnx")

    def policy(obs, state):
        inputs = common.env.export.named_parts("obs", obs) | {"state": state}
        return session.run(None, {name: x.numpy() for name, x in inputs.items()})

    return policy


RUNTIMES = pytest.mark.parametrize("load", [in_torch, pytest.param(in_onnx, marks=pytest.mark.slow)])


@RUNTIMES
def test_an_input_that_is_not_finite_raises_an_error(load):
    obs, policy = export_arm(), load()
    for wild in (torch.tensor([1, np.nan]), torch.tensor([-np.inf, 1])):
        with pytest.raises(Exception, match="is not finite"):
            policy(obs | {"joints": wild}, torch.zeros(2))
        with pytest.raises(Exception, match="is not finite"):
            policy(obs, wild)
    assert policy(obs, torch.tensor([-0.5, 9]))[-1].tolist() == [-0.5, 9]


@RUNTIMES
def test_an_action_that_overflows_raises_an_error(load):
    common.export_policy(Square(), torch.ones(()), {"state_size": 0}, Path())
    policy = load()
    assert policy(torch.tensor(3.0), torch.zeros(0))[0].tolist() == 9
    with pytest.raises(Exception, match="is not finite"):
        policy(torch.tensor(1e30), torch.zeros(0))


def test_every_input_and_output_is_described():
    export_arm(names={"obs.joints": ["a", "b"], "action": ["c", "d", "e"]}, fps=None)
    state = {"shape": [2], "dtype": "float32"}
    assert json.loads(Path("policy.json").read_text()) == {
        "state_size": 2,
        "inputs": [
            {"name": "obs.camera", "shape": [2, 2], "dtype": "uint8"},
            {"name": "obs.joints", "shape": [2], "dtype": "float32", "names": ["a", "b"]},
            {"name": "state"} | state,
        ],
        "outputs": [
            {"name": "action.move", "shape": [2], "dtype": "float32", "names": ["c", "d"]},
            {"name": "action.tool", "shape": [], "dtype": "int64", "names": ["e"]},
            {"name": "next_state"} | state,
        ],
    }


@only([DIFFUSION_POLICY, GAIL, SFBC])
def test_a_recordings_joint_names_and_frame_rate_reach_an_export_made_without_it(script):
    pytest.importorskip("pyarrow")
    shutil.unpack_archive(ROOT / "tests/data/recordings/lerobot-v3.0.zip", "set")
    path = next(Path("set").rglob("info.json"))
    info = json.loads(path.read_text())
    info["features"]["action"]["names"] = {"motors": ["lift", "grip"]}
    path.write_text(json.dumps(info))

    flags = "--algo bc --bc-epochs 1" if script is GAIL else "--total-timesteps 2"
    script.cli(f"{script.tiny} {flags} --dataset {path.parents[1]} --obs-keys state --run-dir run --device cpu")
    shutil.rmtree("set")
    script.cli("--evaluate run/last.pt --export --device cpu")
    facts = json.loads(Path("run/policy.json").read_text())
    assert (facts["fps"], facts["inputs"][0]["names"], facts["outputs"][0]["names"]) == (
        10,
        ["x", "y"],
        ["lift", "grip"],
    )
