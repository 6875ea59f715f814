"""Evens out the channels of a tensor."""
