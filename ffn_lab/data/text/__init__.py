"""From a corpus to windows of tokens: read, divide, tokenize into a cache, and cut."""
