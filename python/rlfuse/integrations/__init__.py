"""Drop-ins for verl, TRL, Liger and OpenRLHF. Import the one that you need."""

__all__: list[str] = []
