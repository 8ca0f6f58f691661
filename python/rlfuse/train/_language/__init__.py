"""A run that trains a language model on tasks."""
