"""NumPy and IPOPT solvers inside autograd. Nothing here needs an engine."""

from stoker.solvers.bridge import differentiable
from stoker.solvers.check import check_gradient
from stoker.solvers.optimum import SolveError, minimize

__all__ = ["SolveError", "check_gradient", "differentiable", "minimize"]
