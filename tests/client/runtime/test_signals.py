"""Signals at every line of a save, a step and a wait, and calls that overlap in other ways."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time

import pytest
import torch

import ckptd
import ckptd_client
from ckptd import UsageError
from ckptd_client import Client, load
from ckptd_client.job.preemption import SignalWatch
from ckptd_client.save.capture import Capture
from support.jobs import run_alone
from support.states import assert_same, frozen_copy, trained
from support.steps import debris_in, steps_in

ROOTS = tuple(os.path.dirname(package.__file__) for package in (ckptd, ckptd_client))


class AtNewLines:
    """Sends a signal at the first of ckptd's lines that has not had one yet, once in each block."""

    def __init__(self, number):
        self.number, self.lines, self.sent = number, set(), False

    def __enter__(self):
        self.sent = False
        sys.settrace(self._trace)

    def __exit__(self, *_):
        sys.settrace(None)

    def _trace(self, frame, event, _):
        if self.sent or not frame.f_code.co_filename.startswith(ROOTS):
            return None
        if event == "line" and (frame.f_code, frame.f_lineno) not in self.lines:
            self.lines.add((frame.f_code, frame.f_lineno))
            self.sent = True
            signal.raise_signal(self.number)
        return self._trace


def small_state():
    weight = torch.nn.Parameter(torch.rand(1 << 16))
    weight.grad = torch.rand(1 << 16)
    optimizer = torch.optim.AdamW([weight])
    optimizer.step()
    return {"model": torch.nn.ParameterList([weight]), "optimizer": optimizer}


def ctrl_c_at_every_line(rank, store):
    state, interrupter = small_state(), AtNewLines(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client("run", store=store, keep_last=2, timeout=20) as client:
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
    assert steps_in(store)[-1] == step > 300 and not debris_in(store)
    assert_same(load("run", store=store), expected)


def test_ctrl_c_at_any_line_of_a_save_or_a_wait_leaves_it_whole_or_absent(store):
    run_alone(ctrl_c_at_every_line, store)


def save_from_a_handler_at_every_line(rank, store):
    def handler(*_):
        nested.append(client.save(state, step=step).wait())

    state, interrupter = small_state(), AtNewLines(signal.SIGTERM)
    signal.signal(signal.SIGTERM, handler)
    with Client("run", store=store, keep_last=2, timeout=20) as client:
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
    assert step > 300 and signal.getsignal(signal.SIGTERM) is handler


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
                return step


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_at_any_line_of_the_next_step_loses_no_save(store, number):
    assert run_alone(signals_in_the_next_step, store, number, 0) > 30


def test_a_second_ctrl_c_goes_through_and_still_loses_no_save(store):
    run_alone(signals_in_the_next_step, store, signal.SIGINT, 2)


class Calling:
    def __init__(self, call):
        self.call = call

    def state_dict(self):
        self.call()
        return {}

    def load_state_dict(self, state):
        self.call()


def test_a_call_from_inside_another_is_refused_by_name(store):
    with Client("run", store=store) as client:
        client.save({"hook": Calling(int)}, step=1)
        for inner, call in {"save": lambda: client.save({}, step=9), "close": client.close}.items():
            with pytest.raises(UsageError, match=f"{inner} was called in the middle of save"):
                client.save({"hook": Calling(call)}, step=2)
            with pytest.raises(ckptd.MismatchError, match=f"{inner} was called in the middle of restore"):
                client.restore({"hook": Calling(call)})
        client.save({}, step=3)
    assert steps_in(store) == [1, 3]


def test_saves_from_several_threads_run_one_after_the_other(store):
    def save(first):
        for step in range(first, 24, 4):
            client.save(state | {"step": torch.full((1 << 18,), step)}, step=step).wait()

    state = trained(width=512)
    with Client("run", store=store) as client:
        threads = [threading.Thread(target=save, args=(first,)) for first in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    for step in range(24):
        assert_same(load(f"run@{step}", store=store), frozen_copy(state) | {"step": torch.full((1 << 18,), step)})


def terminate_children(rank, store):
    def terminate():
        for _ in range(10):
            child = multiprocessing.Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join(30)
            assert child.exitcode == -signal.SIGTERM

    with Client("run", store=store) as client:
        client.should_stop()
        terminate()
        client.save({"forking": Calling(terminate)}, step=1)
        assert not client.should_stop()
        signal.raise_signal(signal.SIGTERM)
        assert client.should_stop()


def test_a_child_that_is_terminated_as_it_starts_ends(store):
    run_alone(terminate_children, store)


def watch_in_a_child(rank):
    def watch_for_a_while():
        SignalWatch().close()
        signal.raise_signal(signal.SIGTERM)

    with contextlib.closing(SignalWatch()):
        child = multiprocessing.Process(target=watch_for_a_while)
        child.start()
        child.join()
    return child.exitcode


def test_a_child_whose_own_watch_has_closed_can_be_terminated():
    assert run_alone(watch_in_a_child) == -signal.SIGTERM
