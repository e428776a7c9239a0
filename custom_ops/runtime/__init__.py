"""What all op families share: registration, launching, the GPU, and small pieces of kernels."""
