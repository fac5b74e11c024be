"""Gymnasium as a script sees it: opening, stepping and scoring an environment, video and export."""
