import json
from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import pytest
import torch
from scripts import (
    CTDAGGER,
    DAGGER,
    DIAYN,
    DIFFUSION_POLICY,
    DREAMER,
    FQL,
    GAIL,
    PLANET,
    PVN_BIDOMAIN,
    SAC_RNN,
    SFBC,
    checkpoint,
    only,
    refused,
)

import common
import dreamer
from examples import (
    better_mode,
    candidates,
    flock,
    gallery,
    imagine,
    modes,
    read_memory,
    reward_map,
    robot_trainer,
    routes,
    skills,
    visits,
)

KINDS = [{}, {"actions": "discrete", "observations": "dict", "ending": "terminated"}]


@pytest.mark.parametrize("env_kwargs", [*KINDS, {"observations": "stack", "length": 1}])
def test_imagine_draws_a_picture(env_kwargs):
    DREAMER.train("--total-timesteps 20", **env_kwargs)
    imagine.main(Path("run/last.pt"))
    assert imageio.imread("run/imagined.png").std() > 0


@pytest.mark.parametrize("env_kwargs", KINDS)
def test_candidates_draws_a_picture(env_kwargs):
    PLANET.train("--total-timesteps 20", **env_kwargs)
    candidates.main(Path("run/last.pt"), decision=50)
    assert imageio.imread("run/candidates.png").std() > 0


@only([DAGGER, CTDAGGER])
def test_flock_draws_a_picture(script):
    script.train("--env folio_envs:Flocking-v0 --total-timesteps 5", n_agents=10, max_episode_steps=5)
    flock.main(Path("run/last.pt"))
    assert imageio.imread("run/flock.png").std() > 0


@pytest.mark.parametrize(
    "flags, env_kwargs", [("--env Pendulum-v1", {"max_episode_steps": 9}), ("--rnn", GAIL.awkward)]
)
def test_reward_map_draws_a_picture(flags, env_kwargs):
    GAIL.train(f"--total-timesteps 5 {flags}", **env_kwargs)
    reward_map.main((Path("run/best.pt"), Path("run/last.pt")))
    assert imageio.imread("run/reward_map.png").std() > 0


def test_read_memory_draws_a_picture_where_something_is_hidden():
    SAC_RNN.train("--env folio_envs:CueRecall-v0 --total-timesteps 20")
    read_memory.main(Path("run/last.pt"))
    assert imageio.imread("run/memory.png").std() > 0

    SAC_RNN.train("--total-timesteps 5 --overwrite")
    with refused('info["hidden"]'):
        read_memory.main(Path("run/last.pt"))


@pytest.mark.parametrize("flags", ["", "--skill-entries 1"])
def test_skills_draws_a_picture(flags):
    DIAYN.train(f"--total-timesteps 20 {flags}")
    skills.main(Path("run/last.pt"), paths=2)
    assert imageio.imread("run/skills.png").std() > 0


def test_visits_draws_a_picture(pvn_start):
    PVN_BIDOMAIN.train("--total-timesteps 1")
    for path in (Path("start.pt"), Path("run/last.pt")):
        visits.main(path, episode=2)
        assert imageio.imread(path.with_name("visits.png")).std() > 0


def test_better_mode_draws_a_picture():
    FQL.train("--env folio_envs:Stitch-v0 --total-timesteps 20")
    better_mode.main(Path("run/last.pt"))
    assert imageio.imread("run/better_mode.png").std() > 0


def test_modes_draws_a_picture():
    SFBC.train()
    modes.main(Path("run/last.pt"), entry=1, dimension=1)
    assert imageio.imread("run/modes.png").std() > 0


@pytest.mark.parametrize("env_kwargs", KINDS)
def test_the_robots_files_become_aligned_rows(spy, tmp_path, monkeypatch, env_kwargs):
    args = DREAMER.args("--total-timesteps 21 --prefill 7", **env_kwargs)
    env = common.make_env(args)
    agent = dreamer.Dreamer(env.observation_space, env.action_space, args)
    robot_trainer.export(agent, tmp_path, step=0)
    monkeypatch.setattr(robot_trainer.time, "sleep", lambda _: robot_trainer.export(agent, tmp_path, step=21))
    robot_trainer.robot(args, tmp_path)

    files = robot_trainer.episode_files(tmp_path)
    rows, steps = robot_trainer.read_episode(agent, files[-1])
    assert (len(files), len(rows), steps) == (3, 8, 7)
    assert [bool(row["first"]) for row in rows] == [True] + [False] * 7
    assert [bool(row["terminal"]) for row in rows] == [False] * 7 + [bool(env_kwargs)]
    for row, executed in zip(rows[1:], spy.actions[-7:], strict=True):
        np.testing.assert_allclose(agent.actions.to_env(row["action"]), executed, atol=1e-5)
        assert row["reward"] == pytest.approx(np.ravel(executed)[0])


def test_the_robot_tells_the_policy_what_it_really_did(spy, tmp_path):
    args = DREAMER.args()
    env, told = common.make_env(args), []
    robot_trainer.export(dreamer.Dreamer(env.observation_space, env.action_space, args), tmp_path, step=0)
    facts = json.loads(Path("policy.json").read_text())

    def policy(obs, state):
        told.append(state[slice(*facts["last_action"])].clone())
        return torch.tensor([1.0, 3.0]), state

    robot_trainer.play(env, policy, facts, noise=0.3, at_random=False)
    np.testing.assert_allclose(torch.stack(told[1:]), spy.actions[:-1])
    assert np.std(spy.actions, axis=0).min() > 0.1


def test_the_trainer_takes_each_file_once_and_skips_bad_ones(capsys):
    folder = Path("run")
    (folder / "episodes").mkdir(parents=True)
    good = {"observation": np.ones((8, 2)), "action": np.full((7, 2), 2.5), "terminated": False, "steps": 7}
    (folder / "episodes/episode-0.npz").write_text("not an archive")
    np.savez(folder / "episodes/episode-1.npz", **good, reward=np.full(7, np.nan))
    np.savez(folder / "episodes/episode-2.npz", **good, reward=np.ones(6))
    for number in range(3, 7):
        np.savez(folder / f"episodes/episode-{number}.npz", **good, reward=np.full(7, number))

    for budget in (14, 28):
        robot_trainer.trainer(DREAMER.args(f"--run-dir run --total-timesteps {budget}"), folder)
    rewards = torch.cat([checkpoint(path)["reward"] for path in sorted(folder.glob("replay/*"))])
    assert rewards.view(4, 8)[:, 1].tolist() == [3, 4, 5, 6]
    assert capsys.readouterr().err.count("Skipped") == 3 and (folder / "policy.pt2").exists()


def test_the_gallery_puts_videos_side_by_side():
    DAGGER.train("--total-timesteps 20 --video")
    for count in (1, 2):
        gallery.main((Path("run"),) * count, Path(f"{count}.gif"))
    one, two = imageio.imread("1.gif"), imageio.imread("2.gif")
    assert two.shape[1] == 2 * one.shape[1] and two.std() > 0


def test_routes_draws_a_picture():
    DIFFUSION_POLICY.train("--env folio_envs:TwoRoutes-v0 --total-timesteps 2")
    routes.main((Path("run/last.pt"),) * 2, samples=3)
    assert imageio.imread("run/routes.png").std() > 0

    DIFFUSION_POLICY.train("--total-timesteps 2 --overwrite")
    with refused("TwoRoutes-v0"):
        routes.main((Path("run/last.pt"),))
