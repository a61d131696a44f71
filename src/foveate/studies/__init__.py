"""The experiments of the two papers and the leaderboard, built on the workflows."""
