"""The leaderboard: every defence trained on one backbone and audited alike."""
