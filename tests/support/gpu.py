"""A stand-in for a GPU, whose memory is all CPU tensors. It checks order, and says nothing of CUDA itself.

Queued work is done as late as the waits allow: never, unless something waits for it. So training's stream and ckptd's
overtake each other wherever nothing orders them.
"""

import sys
import threading
from collections import deque

import pytest
import torch

from ckptd_client.runtime import devices
from ckptd_client.runtime.devices.base import Device


class Stream:
    def __init__(self):
        self._work, self._done, self.queued = deque(), 0, 0

    def queue(self, work):
        self._work.append(work)
        self.queued += 1

    def advance(self, position):
        while self._done < position:
            self._done += 1
            self._work.popleft()()

    @property
    def idle(self):
        return not self._work


class LateGpu(Device):
    queues = True

    def __init__(self):
        self._lock, self._training, self._side = threading.RLock(), Stream(), Stream()
        self.pinned, self.faults = {}, []
        self.waiters, self.ignored = set(), None
        """The functions that have waited, and one whose waits do nothing."""
        self.in_flight = self.most_in_flight = 0

    def launch(self, kernel):
        """Queue work as training would."""
        with self._lock:
            self._training.queue(kernel)

    def finish_training(self):
        with self._lock:
            self._training.advance(self._training.queued)

    def follow(self):
        if self._heeds():
            with self._lock:
                self._side.queue(lambda position=self._training.queued: self._training.advance(position))

    def synchronize(self):
        if self._heeds():
            with self._lock:
                self._side.advance(self._side.queued)
                self._training.advance(self._training.queued)

    def run(self, work):
        def wait():
            if self._heeds():
                with self._lock:
                    self._side.advance(position)

        with self._lock:
            self._side.queue(work)
            position = self._side.queued
        return wait

    def copy(self, copies, transfers=()):
        def late():
            self.in_flight -= 1
            ends = [[each.data_ptr() for each in copy] for copy in copies] + [each[:2] for each in transfers]
            if all(any(map(self._is_pinned, pair)) for pair in ends):
                self._copy(copies, transfers)
            else:
                self.faults.append("a copy met memory that was not pinned")

        with self._lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
            return self.run(late)

    def pin(self, address, nbytes):
        self.pinned[address] = nbytes
        return lambda: self.pinned.pop(address)

    def assert_at_rest(self):
        assert self._side.idle and not self.pinned and not self.faults

    def _is_pinned(self, address):
        return any(0 <= address - start < nbytes for start, nbytes in list(self.pinned.items()))

    def _heeds(self):
        self.waiters.add(waiter := sys._getframe(2).f_code.co_qualname)
        return waiter != self.ignored


@pytest.fixture
def gpu(monkeypatch):
    return install(monkeypatch.setattr)


def install(patch=setattr):
    double = LateGpu()
    patch(devices, "of", lambda device: double if device == torch.device("cpu") else devices.AT_ONCE)
    return double
