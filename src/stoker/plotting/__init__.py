"""Turns logs into curves, and draws those as a figure or as a page. It needs no torch."""
