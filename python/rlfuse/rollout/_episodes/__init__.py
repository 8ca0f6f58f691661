"""The rollout worker for tasks of several turns, in an environment or with tools."""
