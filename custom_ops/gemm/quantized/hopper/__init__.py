"""The product of many rows with 4-bit weights on Hopper, in Gluon."""
