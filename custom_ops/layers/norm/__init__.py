"""RMS norm and layer norm."""
