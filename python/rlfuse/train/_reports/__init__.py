"""What a run shows: the display, rollouts, trackers, plots and the report."""
