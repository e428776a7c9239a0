"""Dense matrix products of any size."""
