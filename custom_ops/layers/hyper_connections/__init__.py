"""Hyper-connections: the gates of several residual streams, their collapse and their mixing."""
