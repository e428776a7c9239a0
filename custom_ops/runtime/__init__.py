"""What all op families share: registration, launching, the card, and small pieces of kernels."""
