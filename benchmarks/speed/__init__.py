"""Timings, which need an idle machine."""
