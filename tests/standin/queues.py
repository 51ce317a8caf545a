"""Streams that put work off for as long as they may, events, and graph capture."""

import time
from collections import deque

from cuda.bindings.driver import CUresult


class Refusal(Exception):
    """Carries the status that the driver returns."""


class Capture:
    def __init__(self, origin):
        self.origin, self.streams, self.work, self.is_spoilt = origin, {origin}, [], False

    def refuse(self, status):
        self.is_spoilt = True
        raise Refusal(status)


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.queued, self.capture = gpu, deque(), 0, None

    def add(self, work):
        (self.capture.work if self.capture else self.queue).append(work)
        self.queued += not self.capture

    def has_reached(self, place):
        return self.queued - len(self.queue) >= place

    def run_to(self, place):
        while not self.has_reached(place):
            self.queue.popleft()()

    def poll(self, place):
        """Each time it is asked, it does one more thing."""
        if not self.has_reached(place):
            self.queue.popleft()()
            raise Refusal(CUresult.CUDA_ERROR_NOT_READY)

    def end(self):
        if self.capture:
            self.capture.refuse(CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED)
        return self.queued

    def wait(self, event):
        if event.capture:
            self.capture = event.capture
            self.capture.streams.add(self)
        elif event.stream and self.capture:
            self.capture.refuse(CUresult.CUDA_ERROR_STREAM_CAPTURE_ISOLATION)
        elif event.stream:
            self.add(lambda stream=event.stream, place=event.place: stream.run_to(place))

    def end_capture(self):
        capture = self.capture
        for stream in capture.streams:
            stream.capture = None
        if capture.is_spoilt:
            raise Refusal(CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED)
        return capture.work


class Event:
    def __init__(self, gpu, is_timed):
        self.gpu, self.is_timed = gpu, is_timed
        self.stream = self.capture = self.seconds = None

    def record(self, stream):
        if stream.gpu != self.gpu:
            raise Refusal(CUresult.CUDA_ERROR_INVALID_HANDLE)
        if self.is_timed:
            stream.add(lambda: setattr(self, "seconds", time.perf_counter()))
        self.stream, self.place, self.capture = stream, stream.queued, stream.capture

    def advance(self, how):
        if self.capture:
            self.capture.refuse(CUresult.CUDA_ERROR_CAPTURED_EVENT)
        if self.stream:
            how(self.stream, self.place)
