"""The exceptions. The `Invalid...` errors and `PickleFailure` leave the communicator usable."""

from __future__ import annotations


class Error(RuntimeError):
    """The base class of all errors. The message names the rank, the operation and what to check."""

    culprit: int | None
    """The rank that caused the error: it died, aborted, made a mismatched call or never joined."""

    argument: str | None
    """The name of the invalid argument, if there is one."""

    def __init__(self, message: str, culprit: int | None = None, argument: str | None = None):
        super().__init__(message)
        self.culprit = culprit
        self.argument = argument


class InvalidArgument(Error, ValueError):
    """An argument is invalid. Nothing was sent."""


class InvalidSetting(Error, ValueError):
    """An environment variable is malformed."""


class InvalidUsage(Error):
    """The call is not allowed here, such as in a forked child or after `close`."""


class PickleFailure(Error):
    """An object cannot be pickled or unpickled. All ranks have made the call, and can go on."""


class Mismatch(Error):
    """The ranks made mismatched calls, or created the communicator with different settings."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""


class PeerLost(Error):
    """A rank died, or exited while a call still needed it."""


class NetworkFailure(Error, ConnectionError):
    """A connection between two ranks was reset, refused or silent. Both may still be running."""


class Evicted(Error):
    """This rank was cut off from the others, so a recovery cannot include it."""


class Aborted(Error):
    """This rank or another aborted the communicator."""


class SystemFailure(Error):
    """A call to the operating system or to a vendor library failed."""


class Unsupported(Error):
    """This build does not support the requested feature."""


def invalid_argument(name: str, problem: str) -> InvalidArgument:
    """Returns the error for the argument `name`. Its message is `name` followed by `problem`."""
    return InvalidArgument(f"`{name}` {problem}", argument=name)


# This makes tracebacks and pickles use the public names.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "infiniccl"
