"""The published records. `harness.leaderboard` reads them."""
