"""DeepSeek-V4's compressor."""
