"""Notices whatever a run has changed, restores what it can, and names the rest."""
