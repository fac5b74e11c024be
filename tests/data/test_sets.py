"""Several recordings, their weights, and keeping only some episodes."""

from pathlib import Path

import h5py
import numpy as np
import pytest
from data_files import ACTIONS, D4RL, END, EPISODES, LAYOUTS, OBS, REWARDS, write_minari
from scripts import DIFFUSION_POLICY, GAIL, PHASES, PVN, SFBC, checkpoint, only, refused

import common
import diffusion_critic as sfbc
import diffusion_policy as dp
import gail
from folio_envs import data

READERS = [GAIL, SFBC, DIFFUSION_POLICY]


@pytest.fixture(autouse=True)
def two_sets(isolated):
    """The second has one episode of 4 rows, whose observations are from 100 up."""
    np.savez("a.npz", **LAYOUTS["baselines"])
    np.savez("b.npz", **{key: rows[:4] for key, rows in (D4RL | {"observations": OBS + 100}).items()})


def test_recordings_of_different_formats_lie_end_to_end():
    episodes = data.read(["a.npz", Path("b.npz")])
    assert episodes.obs.tolist() == [*OBS.tolist(), *(OBS[:4] + 100).tolist()]
    assert episodes.end.nonzero()[0].tolist() == [3, 5, 9, 13] and episodes.origin.tolist() == [0] * 10 + [1] * 4
    assert [path.name for path in episodes.files] == ["a.npz", "b.npz"]
    assert episodes.first(2).obs[:, 0].tolist() == [0, 2, 4, 6, 100, 102, 104, 106]

    np.savez("c.npz", **D4RL | {"observations": np.ones((10, 3))})
    with refused("a.npz has observations (2,)", "c.npz has observations (3,)"):
        data.read(["a.npz", "c.npz"])


@only(READERS)
def test_a_repeated_flag_adds_and_one_path_is_a_list_of_one(script):
    args = script.args("--dataset a --seed 3 --dataset=b --dataset 'c d' e --only-tasks x --only_tasks y")
    assert (args.dataset, args.only_tasks, args.seed) == (("a", "b", "c d", "e"), ("x", "y"), 3)
    assert script.module.Args(dataset="a").dataset == script.module.Args(dataset=Path("a")).dataset == ("a",)
    assigned = script.module.Args()
    assigned.dataset = "a"
    assert common.resolve(assigned).dataset == ("a",) and script.args("--dataset ''").dataset == ()


@only(READERS)
def test_a_run_on_two_recordings_resumes_on_those_alone(script):
    script.train("--dataset a.npz b.npz --dataset-weights 1 2 --total-timesteps 5")
    assert list(checkpoint()["inputs"]) == ["a.npz", "b.npz"]
    assert script.cli("--run-dir run --total-timesteps 10 --device cpu")["steps"] == 10
    with refused("--dataset"):
        script.train("--dataset a.npz")


def test_a_pool_has_the_shares_and_every_row():
    origin = np.repeat([0, 1, 2], [1000, 70, 3])
    pool = data.weighted(origin, [0.5, 0.3, 0.2]).numpy()
    np.testing.assert_allclose(np.bincount(origin[pool]) / len(pool), [0.5, 0.3, 0.2], atol=1e-3)
    assert len(np.unique(pool)) == 1073 and np.ptp(np.bincount(pool)[origin == 1]) <= 1
    assert data.weighted(origin, ()).tolist() == list(range(1073))


WEIGHTED = "--dataset a.npz b.npz --dataset-weights 1 3"


def test_gail_imitates_by_the_weights():
    args = GAIL.args(f"{WEIGHTED} --num-demos 0")
    env = common.make_env(args)
    demos = data.Demonstrations(env, args)
    expert = gail.expert_rows(demos, gail.GAIL(env.observation_space, env.action_space, args).policy, args, "cpu")
    from_b = expert["action"][10:]
    assert len(expert["obs"]) == 40 and (expert["obs"][10:] == 10).all() and len(from_b.unique(dim=0)) == 4
    assert len(gail.expert_samples(expert, demos, args)) == 41  # with the one termination


def test_sfbc_draws_by_the_weights(monkeypatch):
    seen = []
    update = sfbc.SfBC.update_behavior

    def watched(agent, state, action):
        seen.extend(state[:, 0].tolist())
        return update(agent, state, action)

    monkeypatch.setattr(sfbc.SfBC, "update_behavior", watched)
    SFBC.train(f"{WEIGHTED} --no-standardise --batch-size 1000 --total-timesteps 2")
    assert np.mean(np.array(seen) >= 100) == pytest.approx(0.75, abs=0.04)


def test_diffusion_policy_draws_by_the_weights_and_holds_out_from_the_larger_set():
    args = DIFFUSION_POLICY.args(f"{WEIGHTED} --num-demos 3")
    env, episodes, _ = data.open_demonstrations(args)
    windows = dp.Windows(episodes, dp.DiffusionPolicy(env.observation_space, env.action_space, args).policy, args)
    assert (windows.training[:, 0] >= 10).float().mean() == pytest.approx(0.75, abs=0.02)
    assert len(windows.held_out) and windows.held_out.max() < 10


@pytest.mark.parametrize(
    "flags, phrase",
    [
        ("--dataset a.npz b.npz --dataset-weights 1", "1 numbers for 2"),
        ("--dataset a.npz b.npz --dataset-weights 1 0", "above 0"),
        ("--dataset a.npz b.npz --dataset-weights 1 nan", "above 0"),
        ("--dataset a.npz b.npz --dataset-weights 1 1e9", "100 times"),
        ("--dataset a.npz a.npz", "twice"),
        ("--dataset a.npz --only-successful", "does not say which episodes succeed"),
        ("--dataset a.npz --only-tasks push", "no task 'push'"),
        ("--dataset a.npz --only-mask train", "no mask 'train'"),
        ("--only-successful", "--dataset"),
        (f"{WEIGHTED} --rnn", "--rnn"),
    ],
)
def test_a_mistake_is_named(flags, phrase):
    with refused(phrase):
        GAIL.train(flags)


@pytest.mark.parametrize("flags", [{"infos/success": np.isin(np.arange(10), [1, 9])}, {"success": [1, 0, 1]}])
def test_only_successful_episodes_and_all_of_a_recording_that_does_not_say(flags):
    np.savez("marked.npz", **D4RL | flags)
    assert data.read(["marked.npz", "b.npz"], only_successful=True).reward.tolist() == [
        *range(4),
        6,
        7,
        8,
        9,
        *range(4),
    ]
    np.savez("marked.npz", **D4RL, success=np.zeros_like(END))
    with refused("leaves no episode"):
        data.read("marked.npz", only_successful=True)


def test_minaris_infos_say_which_episodes_succeed():
    write_minari("probe/mine-v0")
    with h5py.File("probe/mine-v0/data/main_data.hdf5", "a") as file:
        for number, rows in enumerate(EPISODES):
            file[f"episode_{number}/infos/success"] = np.append(False, rows == 4)
    assert data.read("probe/mine-v0", only_successful=True).reward.tolist() == [4, 5]


def test_robomimics_masks():
    with h5py.File("demos.hdf5", "w") as file:
        for number, rows in zip((1, 2, 10), EPISODES, strict=True):
            arrays = {"actions": ACTIONS[rows], "obs/object": OBS[rows], "rewards": REWARDS[rows]}
            file.create_group(f"data/demo_{number}").update(arrays)
        file["mask/train"] = np.array([b"demo_10", b"demo_2"])
        file["mask/valid"] = ["demo_1"]
    assert data.read("demos.hdf5", only_mask="train").reward.tolist() == [4, 5, 6, 7, 8, 9]
    assert data.read("demos.hdf5", only_mask="valid").obs["object"].tolist() == OBS[:4].tolist()
    with refused("'train', 'valid'"):
        data.read("demos.hdf5", only_mask="test")


@pytest.mark.parametrize("correction, kind", [(1, "i"), (0.5, "f")])
def test_corrections_that_all_make_one_choice_leave_the_actions_discrete(correction, kind):
    np.savez("a.npz", observations=OBS, actions=np.arange(10) % 2)
    np.savez("b.npz", observations=OBS, actions=np.full(10, correction))
    action = data.read(["b.npz", "a.npz"]).action
    assert action.dtype.kind == kind and action.tolist() == [correction] * 10 + [0, 1] * 5


@pytest.mark.parametrize("flags", ["--dataset a --dataset b", "--dataset a b"])
@only([PVN, *PHASES])
def test_pvn_takes_one_corpus(script, flags, capsys):
    with pytest.raises(SystemExit):
        script.parse(flags.split())
    assert "one corpus, not 2" in capsys.readouterr().err
    assert script.parse(["--dataset", "my corpus"]).dataset == "my corpus"
