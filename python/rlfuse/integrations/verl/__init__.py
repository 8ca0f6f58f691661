"""The verl plugin. There is nothing to import: verl loads it through its entry point."""

__all__: list[str] = []
