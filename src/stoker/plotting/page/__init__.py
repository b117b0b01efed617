"""The interactive page. `vendor` holds uPlot 1.6.32, unchanged, with its licence."""
