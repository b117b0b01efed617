"""The run's folder, its record, and the checkpoints in it. Nothing here needs torch."""
