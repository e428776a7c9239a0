"""Sending tokens to the ranks that hold their experts, and summing what comes back."""
