"""Implementations of `ops.primitives`. Each backend has one function of the same name for each primitive."""
