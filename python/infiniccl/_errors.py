"""The exceptions. The first three kinds are refusals, which leave a communicator usable."""

from __future__ import annotations


class Error(RuntimeError):
    """Why a call failed. The message says who, during what, and what to look at."""

    culprit: int | None
    """The rank to look at: the one that died, aborted, disagreed or never came."""

    argument: str | None
    """The name of the argument that was refused."""

    def __init__(self, message: str, culprit: int | None = None, argument: str | None = None):
        super().__init__(message)
        self.culprit = culprit
        self.argument = argument


class InvalidArgument(Error, ValueError):
    """An argument is wrong. Nothing was sent."""


class InvalidSetting(Error, ValueError):
    """An environment variable is malformed."""


class InvalidUsage(Error):
    """The call is not allowed here, such as in a forked child or after `close`."""


class Mismatch(Error):
    """Ranks disagree on a call, or on how the communicator is made."""


class Timeout(Error, TimeoutError):
    """A wait reached its deadline."""


class PeerLost(Error):
    """A rank died, or left while a call still needed it."""


class Aborted(Error):
    """This rank or another aborted the communicator."""


class SystemFailure(Error):
    """The operating system or a vendor's library refused something."""


class Unsupported(Error):
    """This build cannot do what was asked."""


def refuse(name: str, problem: str) -> InvalidArgument:
    """The exception for the argument `name`. `problem` continues a sentence that starts with it."""
    return InvalidArgument(f"`{name}` {problem}", argument=name)


# Tracebacks and pickles then have the public names.
for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "infiniccl"
