"""The ops' contract as checks on drawn calls, for `opweld verify` and for the tests."""
