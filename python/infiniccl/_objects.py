"""The calls on Python objects, which are pickled."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, cast

from . import _native
from ._errors import PickleFailure, invalid_argument
from ._pickling import Segments, pack, pack_failure, unpack
from ._request import Request

T = TypeVar("T")


class _Caller:
    _comm: _native.Communicator
    _timeout: float | None

    def _object_call(self) -> _native.ObjectCall:
        return _native.ObjectCall(self._comm, self._timeout)

    def _pack_for(self, object: Any, peer: int, tag: int) -> Segments:
        """Returns the message for a send. If there is none, its receive fails too."""
        try:
            return pack(object, self._comm.rank)
        except PickleFailure as failure:
            self._object_call().start_send(pack_failure(failure), peer, tag)
            raise


class ObjectCalls(_Caller):
    """The blocking calls on any objects that can be pickled. They match only each other.

    **They unpickle what other ranks send, which can run any code.** Use them only among ranks that
    trust each other.

    If an object cannot be pickled, its sender and the ranks that should get it raise
    `PickleFailure`. If one cannot be unpickled, its receiver does. In both cases the call has been
    made on every rank, and the communicator stays usable.
    """

    def send_object(self, object: Any, peer: int, *, tag: int = 0) -> None:
        """Pickles `object` and sends it to `peer`. A large one waits for its receive."""
        message = self._pack_for(object, peer, tag)
        self._object_call().send(message, peer, tag)

    def recv_object(
        self, peer: int | None = None, *, tag: int | None = 0, with_envelope: bool = False
    ) -> Any:
        """Receives an object and unpickles it, which can run any code. None is any peer or tag.

        With `with_envelope`, it returns the object and the `Envelope` that has its sender and tag.
        """
        receive = _Receive(self._comm.rank, with_envelope)
        return receive.result(self._object_call().recv(receive.inbox, peer, tag))

    def broadcast_object(self, object: T | None = None, *, root: int) -> T:
        """Returns `root`'s `object`. The other ranks unpickle it, which can run any code."""
        if root != self._comm.rank:
            return cast(T, self._collective("broadcast", root, [], [root])[0])
        self._collective("broadcast", root, [object], [])
        return cast(T, object)

    def all_gather_object(self, object: T) -> list[T]:
        """Returns a copy of each rank's `object`. Unpickling them can run any code."""
        return self._collective("all_gather", 0, [object], range(self._comm.size))

    def gather_object(self, object: T, *, root: int) -> list[T] | None:
        """Like `all_gather_object`, but only `root` unpickles. The other ranks get None."""
        return self._collective("gather", root, [object], range(self._comm.size)) or None

    def scatter_object(self, objects: Iterable[T] | None = None, *, root: int) -> T:
        """Returns this rank's item of `root`'s `objects`. Unpickling it can run any code."""
        sent = self._one_for_each_rank(objects) if root == self._comm.rank else []
        return cast(T, self._collective("scatter", root, sent, [root])[0])

    def all_to_all_object(self, objects: Iterable[T]) -> list[T]:
        """Returns this rank's item of each rank's `objects`. Unpickling them can run any code."""
        sent = self._one_for_each_rank(objects)
        return self._collective("all_to_all", 0, sent, range(self._comm.size))

    def _one_for_each_rank(self, objects: Iterable[T] | None) -> list[T]:
        wanted = f"must have an item for each of the {self._comm.size} ranks"
        if not isinstance(objects, Iterable):
            raise invalid_argument("objects", f"is of type {type(objects).__name__}, but {wanted}")
        listed = list(objects)
        if len(listed) != self._comm.size:
            raise invalid_argument("objects", f"has {len(listed)} items, but {wanted}")
        return listed

    def _collective(
        self, kind: str, root: int, objects: Sequence[Any], senders: Sequence[int]
    ) -> list[Any]:
        """Sends `objects`, and returns those that this rank receives, which come from `senders`."""
        rank = self._comm.rank
        try:
            messages = [pack(object, rank) for object in objects]
        except PickleFailure as failure:
            self._object_call().collective(kind, root, [pack_failure(failure)] * len(objects))
            raise
        received = self._object_call().collective(kind, root, messages)
        return [unpack(message, sender, rank) for message, sender in zip(received, senders)]


class NonblockingObjectCalls(_Caller):
    """The non-blocking forms of `Communicator.send_object` and `Communicator.recv_object`."""

    def send_object(self, object: Any, peer: int, *, tag: int = 0) -> Request:
        """Pickles `object`, and starts to send it to `peer`.

        Its large arrays are not copied, so do not modify them until the request is done.
        """
        message = self._pack_for(object, peer, tag)
        return Request(self._object_call().start_send(message, peer, tag), lambda _: None)

    def recv_object(
        self, peer: int | None = None, *, tag: int | None = 0, with_envelope: bool = False
    ) -> Request:
        """Starts to receive an object of any size. `wait` unpickles it, which can run any code."""
        receive = _Receive(self._comm.rank, with_envelope)
        return Request(self._object_call().start_recv(receive.inbox, peer, tag), receive.result)


class _Receive:
    """A receive's message, which is unpickled once however many threads wait for it."""

    def __init__(self, rank: int, with_envelope: bool):
        self.inbox = _native.Inbox()
        self._rank, self._with_envelope = rank, with_envelope
        self._lock = threading.RLock()
        self._message: bytes | _native.Memory | None = None
        self._objects: list[Any] = []

    def result(self, envelopes: list[_native.Envelope]) -> Any:
        (envelope,) = envelopes
        with self._lock:
            if not self._objects:
                # After an exception the message stays, so that the next wait tries it again.
                self._message = self._message or self.inbox.take()
                self._objects.append(unpack(self._message, envelope.sender, self._rank))
                self._message = None
        return (self._objects[0], envelope) if self._with_envelope else self._objects[0]
