"""DeepSeek's lightning indexer."""
