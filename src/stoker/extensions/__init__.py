"""Ready-made extensions, to attach with `engine.extend`."""

from stoker.extensions.checkpoint import Checkpoint
from stoker.extensions.early_stopping import EarlyStopping
from stoker.extensions.ema import EMA
from stoker.extensions.evaluate import Evaluate
from stoker.extensions.fail_on_non_finite import FailOnNonFinite
from stoker.extensions.keep_best import KeepBest
from stoker.extensions.log_report import LogReport
from stoker.extensions.observe_lr import ObserveLR
from stoker.extensions.parameter_statistics import ParameterStatistics
from stoker.extensions.profile import Profile
from stoker.extensions.progress_bar import ProgressBar
from stoker.extensions.reduce_on_plateau import ReduceOnPlateau
from stoker.extensions.schedule import Schedule
from stoker.extensions.time_limit import TimeLimit
from stoker.extensions.timing import Timing

__all__ = [
    "EMA", "Checkpoint", "EarlyStopping", "Evaluate", "FailOnNonFinite", "KeepBest", "LogReport",
    "ObserveLR", "ParameterStatistics", "Profile", "ProgressBar", "ReduceOnPlateau", "Schedule",
    "TimeLimit", "Timing",
]  # fmt: skip
