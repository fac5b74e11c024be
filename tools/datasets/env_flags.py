"""The flags with which a command opens an environment, as a script would."""

import argparse
from dataclasses import dataclass

from folio_envs._common import common


@dataclass
class Settings(common.RunArgs):
    pixels: bool = False

    def env_options(self) -> common.EnvOptions:
        return common.EnvOptions(pixels=self.pixels)


def add_env_flags(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument("--env", required=required, default="", metavar="ID", help="a Gymnasium id, as in the scripts")
    parser.add_argument("--env-kwargs", default="{}", metavar="JSON", help="passed to gym.make")
    parser.add_argument("--wrappers", nargs="+", default=(), metavar="SPEC", help="each module:Class, applied in order")
    parser.add_argument("--pixels", action="store_true", help="observe rendered frames; an expert still sees the state")


def open_env(options: argparse.Namespace, seed: int = 0) -> common.Recorder:
    settings = Settings(options.env, options.env_kwargs, seed, wrappers=options.wrappers, pixels=options.pixels)
    return common.make_env(common.resolve(settings))
