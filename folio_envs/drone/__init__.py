"""A drone in a fenced arena follows a written instruction. docs/drone.md describes it.

The task is that of Blukis et al., CoRL 2018 and 2019. The simulator and its templates are this project's.
"""
