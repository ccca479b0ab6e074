"""Between messages and token ids: the tokenizer, the chat template and the output parser."""
