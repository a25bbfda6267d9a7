"""The target as a source of answers and hidden states, in transformers or in SGLang."""
