"""Kimi delta attention (KDA): the chunks and gradients of a rule whose key channels each have their own decay."""
