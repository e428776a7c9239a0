"""The kernels of `paged_attention`. The host knows no length, so each program finds its own work from the sequences.

Every loop counts from 0, for the reason that `attend_keys` gives.
"""
