"""The hook through which an extension saves and resumes a run."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any


class RunHook:
    """Subclass it, and give an extension one as `run_hook`. Every method is optional.

    The methods are in the order of their calls. This class is also the hook of an engine that
    saves nothing.
    """

    def enclose(self, engine: Any) -> AbstractContextManager[None]:
        """A context around each call of `run`, such as a lock on the folder."""
        return nullcontext()

    def has_saved_run(self, engine: Any) -> bool:
        """Whether there is a run to resume. If so, `engine.run_record.start` becomes "resumed"."""
        return False

    def restore(self, engine: Any, data: Any) -> bool:
        """Load the saved run, if there is one. Return False if it has finished.

        The limits are set, and no event has fired. `data` is what `run` was given.
        """
        return True

    def after_started(self, engine: Any) -> None:
        """STARTED's handlers have run. The loop goes on from where `engine.loop.state` says."""

    def after_resume(self, engine: Any) -> None:
        """The saved run is restored whole, and each extension's `after_resume` has run."""

    def safe_point(self, engine: Any, save: bool) -> bool:
        """All handlers of an iteration or an epoch have run. Return whether the run is now saved.

        This is called after each epoch, and after an iteration in which there was a request.
        `save` is true if a save or a suspension was requested. Only a saved run is suspended.
        """
        return False

    def finish(self, engine: Any, stopped_early: bool) -> None:
        """COMPLETED's handlers have run."""
