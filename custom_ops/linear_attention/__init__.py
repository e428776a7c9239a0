"""The gated delta net."""
