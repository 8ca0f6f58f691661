"""Sample with vLLM. Importing this package doesn't import vLLM."""
