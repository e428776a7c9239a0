"""Drawing the next token, with settings for each row, and filtering logits as transformers does."""
