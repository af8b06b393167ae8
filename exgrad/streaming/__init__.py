"""Quantities that are reduced as a backward pass goes by, be it ours or the user's."""

from exgrad.graph.calls import registered
from exgrad.streaming.shards import Shards
from exgrad.streaming.step_stream import StepStream
from exgrad.streaming.stream import Stream, stream

__all__ = ["Shards", "StepStream", "Stream", "registered", "stream"]
