"""Which rows of a log are steps, in which episode and order, and what each earned."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scripts import refused

import common
from folio_envs.data import read


def read_lines(*lines, encoding="utf-8"):
    Path("log.csv").write_text("\n".join(lines), encoding)
    return read("log.csv")


def read_table(**columns):
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pa.table(columns), "log.parquet", row_group_size=2)
    return read("log.parquet")


def by_episode(episodes, column="obs"):
    return [part.ravel().tolist() for part in np.split(getattr(episodes, column), episodes.end.nonzero()[0][:-1] + 1)]


def with_notes(notes, rows=10):
    return ["episode,obs,action,note", *(f"{row // 5},{row},1,{notes.get(row, '')}" for row in range(rows))]


@pytest.mark.parametrize(
    "notes, rows",
    [
        ({2: '"slipped'}, 10),
        ({2: '"slipped'}, 20_000),  # past the parser's limit on a cell
        ({2: '"slipped', 7: '"fell'}, 10),
        ({2: '"', 3: '"'}, 10),
        ({2: '"slipped', 7: 'by 5"'}, 10),
    ],
)
def test_a_stray_quote_is_refused_at_the_line_that_opens_it(notes, rows):
    with refused("log.csv, line 4", "quote"):
        read_lines(*with_notes(notes, rows))


def test_a_note_may_have_quotes_commas_and_several_lines():
    notes = {1: 'by 5"', 2: '"a ""bad"" grip,\nthen left, right, up, down"'}
    assert by_episode(read_lines(*with_notes(notes))) == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


@pytest.mark.parametrize("names, encoding", [(("Иван", "Олег"), "cp1251"), (("Müller", "Möller"), "cp1252")])
def test_labels_stay_apart_in_utf_8_and_are_refused_otherwise(names, encoding):
    lines = ["episode,obs,action", *["first,0,0"] * 2000, *(f"{name},{obs},0" for name in names for obs in (1, 2))]
    assert by_episode(read_lines(*lines, encoding="utf-8-sig"))[1:] == [[1, 2], [1, 2]]
    with refused("log.csv is not UTF-8"):
        read_lines(*lines, encoding=encoding)


def test_each_environment_counts_its_own_episodes():
    rows = [(env, episode, 100 * env + 10 * episode + t) for episode in (0, 1) for t in (0, 1) for env in (0, 1)]
    expected = [[0, 1], [100, 101], [10, 11], [110, 111]]
    lines = [f"Arm-v0,{env},{episode},{obs},0" for env, episode, obs in rows]
    assert by_episode(read_lines("Env ID,env,episode,obs,action", *lines)) == expected
    env, episode, obs = zip(*rows, strict=True)
    assert by_episode(read_table(env=env, episode=episode, obs=obs, action=obs)) == expected


def test_steps_put_the_rows_in_order():
    lines = ["0,,7,,,", "0,10,3,1,30,TRUE", "1,1,5,1,50,", "0,9,2,1,20,", "0,0,1,1,10,", "1,0,4,1,40,"]
    episodes = read_lines("episode,Step,obs,action,reward,terminated", *lines)
    assert by_episode(episodes) == [[1, 2, 3], [4, 5]]
    assert episodes.reward.tolist() == [10, 20, 30, 40, 50]
    assert episodes.terminal.nonzero()[0].tolist() == [2]
    assert by_episode(read_table(episode=[0] * 3, step=[2, 1, 0], obs=[3, 2, 1], action=[0] * 3)) == [[1, 2, 3]]


@pytest.mark.parametrize("cells", [("", ""), ("reach", "grasp"), ("0.02", "0.02")])
@pytest.mark.parametrize("heading", ["step", "timestep"])
def test_a_column_of_steps_that_does_not_count_is_not_used(heading, cells):
    episodes = read_lines(f"episode,{heading},env,obs,action", f"0,{cells[0]},,1,0", f"0,{cells[1]},,2,0")
    assert by_episode(episodes) == [[1, 2]]


@pytest.mark.parametrize(
    "last", [",Total,3,2", ",TOTAL:,,2", "Total,,3,2", "Grand Total,0,3,2", "Source: rig 3", ",Mean"]
)
def test_a_total_or_a_footnote_is_no_episode(last, capsys):
    assert by_episode(read_lines("note,episode,obs,action", ",0,1,1", ",0,2,1", last)) == [[1, 2]]
    assert "line 4" in capsys.readouterr().err


def test_totals_are_told_from_episodes_and_notes_with_such_names():
    lines = ["0,1,1", "0,2,1", "Subtotal,3,2", "1,4,1", "Subtotal,4,1", "Total,7,3"]
    assert by_episode(read_lines("episode,obs,action", *lines)) == [[1, 2], [4]]
    assert by_episode(read_lines("episode,obs,action", "good,1,1", "good,2,1", "average,3,1")) == [[1, 2], [3]]
    assert by_episode(read_lines("failure,episode,obs,action", "total,0,1,1", "total,0,2,1")) == [[1, 2]]
    assert by_episode(read_table(episode=["0", "0", "Total"], obs=[1, 2, 3], action=[1, 1, 2])) == [[1, 2]]


@pytest.mark.parametrize("first", ["", "0"])
def test_a_reward_beside_a_final_observation_shows_that_each_belongs_to_the_row_before(first):
    ended = [f"0,1,1,{first},", "0,2,1,10,", "0,3,,20,TRUE", f"1,4,1,{first},", "1,5,,0,"]
    interrupted = [f"2,6,1,{first},", "2,7,1,30,", f"3,8,1,{first},", f"4,9,,{first},"]
    episodes = read_lines("episode,obs,action,reward,terminated", *ended, *interrupted)
    assert by_episode(episodes) == [[1, 2], [4], [6]]
    assert by_episode(episodes, "reward") == [[10, 20], [0], [30]]
    assert by_episode(episodes, "terminal") == [[False, True], [False], [False]]


@pytest.mark.parametrize("cells, rewards", [("0,5,0", [0, 5]), ("4,5,", [4, 5]), (",5,0", [5, 0])])
def test_a_final_zero_is_a_reward_only_if_the_first_row_has_none(cells, rewards):
    lines = [f"0,1,{action},{reward}" for action, reward in zip(("1", "1", ""), cells.split(","), strict=True)]
    assert read_lines("episode,obs,action,reward", *lines).reward.tolist() == rewards


@pytest.mark.parametrize(
    "text, phrases",
    [
        ("episode,obs,action,reward 0,1,1,5 0,2,,6", ["line 3", "line 2", "action that earned it"]),
        ("episode,obs,action,reward 0,1,1,0 0,2,1, 0,3,,6", ["line 3", "reward is empty"]),
        ("episode,step,obs,action 0,0,1,1 0,1,1,1 0,0,1,1", ["line 4", "already has that step, in line 2"]),
        ("episode,step,obs,action 0,0,1,1 0,,1,1 0,2,1,1", ["line 3", "step is empty"]),
        ("episode,timestep,obs,action 0,0.021,1,1 0,0.019,1,1", ["line 2", "whole numbers"]),
        ("env,episode,obs,action a,0,1,1 ,0,2,1", ["line 3", "env is empty"]),
        ("episode,obs,action 0,1,1 0,2,1 Summe,3,2", ["line 4", "'Summe'", "summary"]),
        ("episode,obs,action 0,1,1 episode,obs,action 0,2,1", ["line 4", "second header"]),
        ("episode,obs,action 0,1, Total,1,0", ["no row with an action"]),
        ("episode,obs,action 0,1e300,1", ["line 2", "not finite"]),
    ],
)
def test_what_could_be_read_in_two_ways_or_none_is_refused(text, phrases):
    with refused("log.csv", *phrases):
        read_lines(*text.split())


def test_files_joined_with_their_headers_and_numbers_as_a_spreadsheet_shows_them():
    lines = ["episode;obs;action", "0;1.250;1", "0;1.005,5;1", "Episode;Obs;Action", "1;\N{MINUS SIGN}0,5;1"]
    assert by_episode(read_lines(*lines)) == [[1250, 1005.5], [-0.5]]


def test_a_row_may_be_longer_than_the_parsers_limit_on_a_cell():
    obs = np.random.default_rng(0).normal(size=(3, 84 * 84))
    header = ",".join(["episode", *(f"obs_{index}" for index in range(84 * 84)), "action"])
    episodes = read_lines(header, *(",".join(["0", *map(repr, row), "1"]) for row in obs.tolist()))
    assert np.array_equal(episodes.obs, obs.astype(np.float32))


@pytest.mark.parametrize("missing", [None, [], [None, None]])
def test_parquets_last_row_may_have_no_list_of_actions(missing):
    action = [[1, 2], [3, 4], missing]
    episodes = read_table(episode=[0] * 3, obs=[[1], [3], [4]], action=action, terminated=[False, True, None])
    assert episodes.obs.tolist() == [[1], [3]]
    assert episodes.action.tolist() == action[:2]
    assert episodes.terminal.tolist() == [False, True]
    with refused("row 1", "action is empty"):
        read_table(episode=[0] * 3, obs=[1, 3, 4], action=[[1, 2], missing, [3, 4]])


def test_a_log_takes_a_small_multiple_of_its_size_in_memory():
    table = np.abs(np.random.default_rng(0).normal(size=(10_000, 8)))
    table[:, 0] = np.arange(len(table)) // 100
    header = "episode,obs_0,obs_1,obs_2,obs_3,obs_4,action_0,reward"
    np.savetxt("log.csv", table, ["%d"] + ["%.1f"] * 7, ",", header=header, comments="")
    tracemalloc.start()
    try:
        episodes = read("log.csv")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.allclose(episodes.obs, table[:, 1:6], atol=0.051)
    assert peak < 5 * Path("log.csv").stat().st_size


def test_a_log_that_cannot_fit_is_refused_from_its_first_rows(monkeypatch):
    monkeypatch.setattr(common.machine, "memory_limit", lambda: 50_000)
    with refused("log.csv needs", "fewer episodes"):
        read_lines("episode,obs,action", *["0,1.5,1"] * 1000, '0,"1')


@pytest.mark.parametrize("name", ["success", "Is Success"])
def test_an_episode_succeeds_if_any_of_its_rows_says_so(name):
    rows = ["a,0,1,FALSE", "b,1,1,", "a,2,,TRUE", "b,3,1,0", "c,4,1,1", "c,5,1,0", "Total,,,2 of 3"]
    read_lines(f"episode,obs,action,{name}", *rows)
    assert by_episode(read("log.csv", only_successful=True)) == [[0], [4, 5]]

    read_table(episode=[0, 0, 1, 1], obs=[0, 1, 2, 3], action=[0.5] * 4, **{name: [False, None, None, True]})
    assert by_episode(read("log.parquet", only_successful=True)) == [[2, 3]]


def test_successes_in_other_words_block_nothing_and_are_not_guessed():
    assert len(read_lines("episode,obs,action,success,is_success", "0,0,1,good,1", "1,1,1,bad,0").end) == 2
    assert len(read_table(episode=[0, 1], obs=[0, 1], action=[0.5] * 2, success=["good", "bad"]).end) == 2
    for name in ("log.csv", "log.parquet"):
        with refused("does not say which episodes succeed"):
            read(name, only_successful=True)
