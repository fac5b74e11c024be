"""Logs in CSV and Parquet files."""

from pathlib import Path

import numpy as np
import pytest
from data_files import ACTIONS, END, FRAMES, OBS, REWARDS, TERMINAL, VECTOR, assert_the_episodes, env_with
from gymnasium.spaces import Box, Dict
from scripts import refused

from folio_envs.data import read

TABLE = {
    "episode": np.cumsum(np.roll(END, 1)),
    "obs_10": OBS[:, 1],
    "obs_2": OBS[:, 0],
    "action_0": ACTIONS[:, 0],
    "action_1": ACTIONS[:, 1],
    "reward": REWARDS,
    "terminated": TERMINAL,
    "truncated": END & ~TERMINAL,
}


def as_text(table):
    return "".join(",".join(map(str, row)) + "\n" for row in [table, *zip(*table.values(), strict=True)])


CLEAN = as_text(TABLE)
HEADER, *LINES = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read_text(text, env=None, **options):
    Path("log.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read("log.csv", env, **options)


def without(*names):
    return as_text({name: column for name, column in TABLE.items() if name not in names})


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "quoted decimal commas": "".join('"' + line.replace(";", '","') + '"\n' for line in GERMAN.splitlines()),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals and spaces": CLEAN.upper().replace("_", " ").replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": '"Prüfstand" 3, episode log;;\nsep=;\n' + GERMAN,
    "index and notes": as_text({"": range(10)} | TABLE | {"note": ['"a, b"'] * 10}),
    "empty for false": CLEAN.replace("False", ""),
    "named episodes": as_text(TABLE | {"episode": np.array(["z", "b", "c"])[TABLE["episode"] - 1]}),
    "interleaved": HEADER + "".join(LINES[row] for row in (0, 4, 1, 6, 5, 2, 7, 3, 8, 9)),
    "final observations": HEADER
    + "".join(line + f"{line[0]},7,7\n" * int(end) for line, end in zip(LINES, END, strict=True)),
    "no terminated": without("terminated"),
    "no flags": without("terminated", "truncated"),
}


@pytest.mark.parametrize("form", SAVED)
def test_however_it_was_saved_it_gives_the_same_episodes(form):
    assert_the_episodes(read_text(SAVED[form], env_with()))


@pytest.mark.parametrize(
    "text, phrases",
    [
        ("", ["empty"]),
        (HEADER, ["no rows"]),
        ("".join(LINES), ["no header"]),
        (CLEAN.encode("utf-16"), ["UTF-8"]),
        (without("episode"), ["no episode column"]),
        (CLEAN.replace("obs_10", "OBS 2"), ["more than one", "obs_2"]),
        (CLEAN.replace("obs_10", "obs_speed"), ["numbered and named"]),
        ("Title\n" + CLEAN.replace(",5.0,", ",lost,", 1), ["line 5", "obs_10", "'lost'"]),
        (CLEAN.replace(",5.0,", ",,", 1), ["line 4", "obs_10", "empty"]),
        (CLEAN.replace("\n2,", "\n,", 1), ["line 6", "episode is empty"]),
        (CLEAN.replace(".", ","), ["line 2", "decimal commas"]),
        (GERMAN.replace(";5,0;", ";5.0;", 1), ["'5.0'", "line 4", "decimal mark"]),
        ('episode,obs,action\n1,"1,250",3\n', ["line 2", "1,250", "thousands"]),
        (CLEAN + "".join(LINES), ["goes on after", "own number"]),
    ],
)
def test_what_cannot_be_read_is_named(text, phrases):
    with refused("log.csv", *phrases):
        read_text(text)


def test_named_columns_are_a_dicts_entries(capsys):
    text = as_text(TABLE | {"obs_arm_speed": REWARDS, "done": END}).replace("obs_10,obs_2", "obs_goal_1,obs_goal_0")
    episodes = read_text(text, env_with(Dict(Goal=VECTOR, arm_speed=Box(0, 9, ()))))
    assert episodes.obs["Goal"].tolist() == OBS.tolist() and episodes.obs["arm_speed"].tolist() == REWARDS.tolist()
    assert "not used: 'done'" in capsys.readouterr().err


def test_parquet_with_a_column_for_each_number_or_with_lists():
    pa, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pa.table(TABLE), "log.parquet", row_group_size=3)
    assert_the_episodes(read("log.parquet"))

    camera = pa.array(FRAMES[:, :4, :4].tolist(), pa.list_(pa.list_(pa.list_(pa.uint8()))))
    lists = {"Episode": TABLE["episode"], "obs_state": OBS.tolist(), "obs_camera": camera, "action": ACTIONS.tolist()}
    parquet.write_table(pa.table(lists | {"reward": REWARDS}), "log.parquet")
    assert_the_episodes(read("log.parquet", env_with()))
    image = read("log.parquet").obs["camera"]
    assert image.dtype == np.uint8 and np.array_equal(image, FRAMES[:, :4, :4])

    parquet.write_table(pa.table(TABLE | {"reward": [1.0, None] * 5}), "log.parquet")
    with refused("row 1", "reward is empty"):
        read("log.parquet")
