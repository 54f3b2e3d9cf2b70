"""Whether placement got worse, or a budget is passed."""
