"""Locks that free themselves when their holder dies."""

import random
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from distrec.progress import Observer, Working, ignore
from distrec.storage.files import remove, write_text
from distrec.storage.places import Place, S3Path

_LEASE_SECONDS = 30.0
_RENEWALS_PER_LEASE = 10


class BusyError(Exception):
    """A living process holds the lock."""


@contextmanager
def locked(lock: Place, wait: bool, observe: Observer = ignore) -> Iterator[None]:
    """Raises BusyError, unless told to `wait`.

    On S3, a holder that is suspended for long loses the lock unawares. What it guards must survive that.
    """
    if isinstance(lock, S3Path):
        with _Lease(lock).held(wait, observe):
            yield
        return
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock, blocking=wait).acquire()
    except Timeout:
        raise BusyError from None
    with held:
        yield


class _Lease:
    """Each contender puts an object into `folder`, and then lists it. One that finds no rival holds the lock.

    S3 lists what was written before, so of two contenders at least one sees the other. The holder keeps
    rewriting its object. Ages come from the server's clock alone.
    """

    def __init__(self, folder: S3Path) -> None:
        self._folder, self._own = folder, folder / secrets.token_hex(8)

    @contextmanager
    def held(self, wait: bool, observe: Observer) -> Iterator[None]:
        released = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=(released,), daemon=True)
        self._acquire(wait, observe)
        renewing.start()
        try:
            yield
        finally:
            released.set()
            renewing.join()
            with suppress(OSError):  # it will expire
                remove(self._own)

    def _acquire(self, wait: bool, observe: Observer) -> None:
        """A rival is alive if it renews. Otherwise it was killed, and its lease is waited out."""
        first_seen: dict[str, float] = {}
        while rivals := self._contend():
            remove(self._own)
            observe(Working(f"Waiting for the holder of {self._folder}"))
            if not wait and any(first_seen.setdefault(key, at) != at for key, at in rivals.items()):
                raise BusyError
            time.sleep(random.SystemRandom().uniform(0.5, 1) * _LEASE_SECONDS / _RENEWALS_PER_LEASE)
            self._own = self._folder / secrets.token_hex(8)  # or a second try would look like a renewal

    def _contend(self) -> dict[str, float]:
        """The time of each unexpired rival's last renewal."""
        write_text(self._own, "")
        renewed = {info.path: info.mtime_ns / 1e9 for info in self._folder.list()}
        now = renewed.pop(self._own.key)
        for key in [key for key, at in renewed.items() if now - at > _LEASE_SECONDS]:
            remove(S3Path(key))
            del renewed[key]
        return renewed

    def _renew_until(self, released: threading.Event) -> None:
        while not released.wait(_LEASE_SECONDS / _RENEWALS_PER_LEASE):
            with suppress(OSError):  # the next renewal may get through
                write_text(self._own, "")
