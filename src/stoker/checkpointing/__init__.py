"""Saves a run and resumes it exactly. `manager` is the way in."""
