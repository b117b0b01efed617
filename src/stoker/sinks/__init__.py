"""Places for the rows of a log, to give to `LogReport(to=[...])`.

Any callable that takes a row is a sink too.
"""

from stoker.sinks.plot import Plot
from stoker.sinks.table import Table

__all__ = ["Plot", "Table"]
