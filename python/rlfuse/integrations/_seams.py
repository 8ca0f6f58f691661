"""Check that a host still has the functions that an adapter replaces or calls."""

import inspect
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    name: str
    installed: str
    supported: str  # a minor version, such as "1.20"

    def moved(self, what: str) -> ImportError:
        return ImportError(
            f"rlfuse supports {self.name} {self.supported}.x, and in the installed {self.name} "
            f"{self.installed} {what}"
        )

    def require(self, owner: object, name: str, parameters: str, *, exact: bool = True) -> None:
        """`owner.name` must take `parameters`, or begin with them unless `exact`."""
        function = getattr(owner, name, None)
        path = f"{getattr(owner, '__name__', owner)}.{name}"
        if not callable(function):
            raise self.moved(f"{path} is missing")
        expected, found = parameters.split(), list(inspect.signature(function).parameters)
        if (found if exact else found[: len(expected)]) != expected:
            raise self.moved(f"{path} takes ({', '.join(found)}), not ({', '.join(expected)})")
