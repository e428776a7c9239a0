"""MLA decoding after a shared prefix."""
