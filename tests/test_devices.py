"""Every script trains, resumes and exports on a stand-in for a GPU, so that a machine with none finds mismatches.

python tests/test_devices.py dreamer gail    # prints the faults of these scripts
"""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

if __name__ == "__main__":
    sys.path[:0] = [str(Path(__file__).resolve().parents[1] / folder) for folder in (".", "tests/support")]
    import second_device

from scripts import DAGGER, DIFFUSION_POLICY, NATURE, PHASES, PVN, RLPD, SCRIPTS, SFBC, TDMPC2, WORLD_MODELS

import common

WITH_IMAGES = [*WORLD_MODELS, NATURE, TDMPC2, DAGGER, DIFFUSION_POLICY, RLPD]
UPDATES = {  # GAIL's `update` also computes a rollout's advantages, on the host
    "gail": ("update_discriminator", "update_generator"),
    "diffusion_critic": ("update_behavior", "update_critic"),
}


@pytest.mark.slow
@pytest.mark.parametrize("scripts", [SCRIPTS[:5], SCRIPTS[5:], [PVN, *PHASES]], ids=["models", "others", "pvn"])
def test_every_script_runs_on_a_second_device(scripts):
    names = [script.name for script in scripts]
    done = subprocess.run([sys.executable, __file__, *names], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert json.loads(done.stdout.splitlines()[-1]) == {name: [] for name in names}


# ---- In the process that has the stand-in ----


def exporting_on_the_cpu(export):
    def checked(module, example):
        held = [value for part in module.modules() for value in vars(part).values()]
        assert not any(isinstance(x, second_device.Other) for x in tree_leaves([held, module.state_dict()]))
        with second_device.switched_off():
            return export(module, example)

    return checked


def watched(update, faults):
    """An update must not make the host wait for the device, nor bring new shapes after the first two."""
    shapes_of = {}  # of each agent's updates

    @functools.wraps(update)
    def watching(agent, *args, **kwargs):
        before = len(second_device.NOTES)
        second_device.SHAPES.clear()
        result = update(agent, *args, **kwargs)
        faults.update(f"{kind} in an update at {place}" for kind, place in second_device.NOTES[before:])

        history = shapes_of.setdefault(agent, [])
        history.append(set(second_device.SHAPES))
        if len(history) > 2:
            new = history[-1] - history[0] - history[1]
            faults.update(f"a new shape in an update: {shape}" for shape in sorted(new)[:1])
        return result

    return watching


def faults_of(script):
    faults = set()
    for cls in vars(script.module).values():
        for name in UPDATES.get(script.name, ["update"]):
            if isinstance(cls, type) and cls.__module__ == script.name and name in vars(cls):
                setattr(cls, name, watched(vars(cls)[name], faults))

    second_device.NOTES.clear()
    with second_device.switched_on():
        if script in SCRIPTS:
            for index, (flags, env_kwargs) in enumerate(variants_of(script)):
                flags += f" --run-dir {script.name}-{index} --eval-episodes 1"
                stop = 55 if script is SFBC else 20  # after its first two stages
                script.train(f"{flags} --total-timesteps {stop}", **env_kwargs)
                script.train(f"{flags} --total-timesteps {stop + 10} --export", **env_kwargs)
        else:
            flags = f"--run-dir {script.name} --eval-every 0 --eval-episodes 1"
            if script is PVN:
                flags += " --control-updates 2 --visitation-updates 2"
            steps = script.train(f"{flags} --total-timesteps 4", max_episode_steps=4)["steps"]
            script.train(f"{flags} --total-timesteps {steps + 2}", max_episode_steps=4)
    if script is PVN:
        shutil.copy(f"{PVN.name}/last.pt", "start.pt")
    return sorted(faults | {f"{kind} at {place}" for kind, place in second_device.NOTES if kind.startswith("mps")})


def variants_of(script):
    yield "", {}
    if script.awkward:
        yield "", script.awkward
    if script is RLPD:
        yield "--env-dataset --utd-ratio 2 --backup-entropy", {}
    if script in WITH_IMAGES:
        yield "" if script is TDMPC2 else "--image-size 5", {"observations": "image"}


if __name__ == "__main__":
    from tempfile import TemporaryDirectory

    common.run.pick_device = lambda name: second_device.DEVICE
    torch.export.export = exporting_on_the_cpu(torch.export.export)
    chosen = [script for script in (*SCRIPTS, PVN, *PHASES) if script.name in sys.argv[1:]]
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        print(json.dumps({script.name: faults_of(script) for script in chosen}))
