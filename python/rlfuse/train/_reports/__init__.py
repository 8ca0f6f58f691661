"""What a run shows: the display, samples, trackers and plots."""
