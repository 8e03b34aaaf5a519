"""The errors that gradwire raises on purpose. Each message names the cause and the fix."""


class GradwireError(RuntimeError):
    """Something that the user can put right. The command line prints it without a traceback."""


class UsageError(GradwireError, ValueError):
    """An argument, a file or a model that gradwire cannot work with."""


class PeerError(GradwireError):
    """Another rank died, stalled or fell out of step."""
