"""Showing flights, for --video, --render and --instruction."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from .._common import common, require, say
from .data import Agent, Args, Data, words_in
from .flight import Flight
from .scene import Task


def check_outputs(args: Args) -> None:
    require(not args.export, "PVN has no --export: it is no function of one observation. last.pt holds its weights.")
    require(args.evaluate or not args.instruction, "--instruction needs a trained model. Add --evaluate RUN/last.pt.")


def own_task(agent: Agent, data: Data) -> Task:
    """The user's sentence, in the first unseen layout that shows the most of what the model takes it to mention."""
    text = agent.args.instruction
    require(len(text) <= 2000, "--instruction is over 2,000 characters. Give a sentence or two.")
    require(
        agent.source != "targets", f"{agent.args.evaluate} has no trained stage 1, so it cannot read. Name a later one."
    )
    if unknown := [word for word in dict.fromkeys(words_in(text)) if word not in data.ids]:
        say(f"Words that the model does not know: {', '.join(unknown)}")
    logits = agent.heads["language"](agent.text(data.tokens([text])))[0].tolist()

    def shown(task: Task) -> int:
        landmarks = zip(task.layout.classes, task.layout.positions, strict=True)
        return sum(logits[k] > 0 and agent.camera.sees(task.start, *spot) for k, spot in landmarks)

    return replace(max(data.held_out(data.world.split, agent.args.eval_episodes), key=shown), instruction=text)


def replay(env: gym.Env, flight: Flight) -> Iterator[Any]:
    env.reset(options={"task": flight.task})
    yield env.render()
    for action in flight.actions:
        env.step(np.array(action))
        yield env.render()


def flights_to_show(agent: Agent, data: Data) -> list[Flight]:
    if not data.env.render_mode:
        return []
    require(agent.controller.trained, "Stage 2 has not been trained, so there is no flight to show.")
    args = agent.args
    tasks = [own_task(agent, data)] if args.instruction else data.held_out(data.world.split, args.eval_episodes)
    return agent.fly(data, tasks if args.render else tasks[-1:], data.style_for(agent))


def show(agent: Agent, data: Data, flights: Sequence[Flight], folder: Path) -> None:
    data.world.style = data.style_for(agent)
    if agent.args.video or agent.args.instruction:
        common.write_video(replay(data.world, flights[-1]), data.env.metadata["render_fps"], folder)
    if agent.args.render:
        with gym.wrappers.HumanRendering(data.world) as window:
            for flight in flights:
                list(replay(window, flight))
