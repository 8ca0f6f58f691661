"""The keys of verl, and what becomes of each here."""
