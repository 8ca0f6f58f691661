"""What decides which rollouts run, and what to make of them."""
