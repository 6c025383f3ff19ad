"""Running a saved adapter: prediction, evaluation and inspection."""
