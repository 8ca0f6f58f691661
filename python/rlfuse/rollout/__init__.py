"""Rollout workers: tasks in, groups of scored trajectories out. Nothing here is public yet."""

__all__: list[str] = []
