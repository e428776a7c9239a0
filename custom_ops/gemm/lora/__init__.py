"""Linear layers for training: with LoRA adapters, or around a gated activation."""
