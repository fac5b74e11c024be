"""The installed package, `folio_rl`: the scripts as modules, and the `folio-rl` command that runs them.

from folio_rl import dreamer

dreamer.train(dreamer.Args(env="CartPole-v1"))
"""

import sys

from .loader import ScriptFinder

sys.meta_path.append(ScriptFinder())
