"""Rollout workers and learners as Ray actors, behind the interfaces of local ones."""
