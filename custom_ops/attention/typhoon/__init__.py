"""MLA that expands the keys which many queries read, and reads the others as latents."""
