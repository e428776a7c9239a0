"""The towers of vision-language models, whose images come in any size and number."""
