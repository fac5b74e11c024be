"""Experiments that need more than a script's flags."""
