"""Signals at every line of a save, a step and a wait."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest
import torch

import ckptd
import ckptd_client
from ckptd_client import Client, load
from ckptd_client.save.capture import Capture
from support.jobs import run_alone
from support.states import assert_same, frozen_copy
from support.steps import debris_in, steps_in

ROOTS = tuple(os.path.dirname(package.__file__) for package in (ckptd, ckptd_client))


class AtNewLines:
    """Sends a signal at the first of ckptd's lines that has not had one yet, once in each block.

    If it is held back, the block stands for the lines that follow too, as far as they would have held it back alike.
    """

    def __init__(self, number):
        self.number, self.lines, self.sent, self._over = number, set(), False, False

    def __enter__(self):
        self.sent = self._over = False
        sys.settrace(self._trace)

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        self._over |= self.sent and not self._would_be_held()
        if self._over or not frame.f_code.co_filename.startswith(ROOTS):
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in self.lines:
            self.lines.add((frame.f_code, frame.f_lineno))
            if not self.sent:
                self.sent, self._over = True, not self._would_be_held()
                signal.raise_signal(self.number)
        return self._trace

    def _would_be_held(self):
        return getattr(signal.getsignal(self.number), "active", False)


def small_state():
    weight = torch.nn.Parameter(torch.rand(1 << 16))
    weight.grad = torch.rand(1 << 16)
    optimizer = torch.optim.AdamW([weight])
    optimizer.step()
    return {"model": torch.nn.ParameterList([weight]), "optimizer": optimizer}


def ctrl_c_at_every_line(rank, store):
    state, interrupter = small_state(), AtNewLines(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client("run", store=store, keep_last=2) as client:
        for step in itertools.count():
            expected, interrupted = frozen_copy(state), False
            try:
                with interrupter:
                    client.save(state, step=step).wait()
            except KeyboardInterrupt:
                interrupted = True
            assert interrupted == interrupter.sent, "Ctrl-C was swallowed"
            if not interrupted:
                break
            state["optimizer"].step()
            client.wait()
            if steps_in(store)[-1:] == [step]:
                assert_same(load("run", store=store), expected)
    assert steps_in(store)[-1] == step > 20 and len(interrupter.lines) > 300 and not debris_in(store)
    assert_same(load("run", store=store), expected)


def test_ctrl_c_at_any_line_of_a_save_or_a_wait_leaves_it_whole_or_absent(store):
    run_alone(ctrl_c_at_every_line, store)


def save_from_a_handler_at_every_line(rank, store):
    def handler(*_):
        nested.append(client.save(state, step=step).wait())

    state, interrupter = small_state(), AtNewLines(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handler)
    with Client("run", store=store, keep_last=2) as client:
        for step in itertools.count():
            nested = []
            with interrupter:
                outer = client.save(state, step=step).wait()
            assert len(nested) == interrupter.sent
            for snapshot in (outer, *nested):
                assert_same(load(str(snapshot), store=store), frozen_copy(state))
            if not nested:
                break
            state["optimizer"].step()
    assert step > 20 and len(interrupter.lines) > 300 and signal.getsignal(signal.SIGTERM) is handler


def test_a_signal_handler_can_save_at_any_line_of_a_save_or_a_wait(store):
    run_alone(save_from_a_handler_at_every_line, store)


def signals_in_the_next_step(rank, store, number, presses):
    def late(capture, drain=Capture._drain):
        if threading.current_thread() is not threading.main_thread():
            stepped.wait(60)
        drain(capture)

    def start(capture, job, real=Capture._start):
        while sent_later and threading.current_thread() is threading.main_thread():
            signal.raise_signal(sent_later.pop())
        return real(capture, job)

    state, stepped, sent_later = small_state(), threading.Event(), []
    Capture._drain, Capture._start = late, start
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    interrupter = AtNewLines(number)
    with Client("run", store=store, keep_last=2, overlap="all") as client:
        for step in itertools.count():
            expected = frozen_copy(state)
            stepped.clear()
            pending = client.save(state, step=step)
            sent_later += [number] * presses
            with (
                contextlib.suppress(KeyboardInterrupt, SystemExit),
                contextlib.nullcontext() if presses else interrupter,
            ):
                state["optimizer"].step()
            stepped.set()
            assert_same(load(str(pending.wait()), store=store), expected)
            if not interrupter.sent:
                return len(interrupter.lines)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_line_of_the_next_step_loses_no_save(store, number):
    assert run_alone(signals_in_the_next_step, store, number, 0) > 30


def test_a_second_ctrl_c_goes_through_and_still_loses_no_save(store):
    run_alone(signals_in_the_next_step, store, signal.SIGINT, 2)
