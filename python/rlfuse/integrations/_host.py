"""Check that a host still has the functions that an adapter replaces or calls."""

import inspect
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class HostLibrary:
    name: str
    installed: str
    supported: str  # the tested release, which is also the oldest that we follow

    @property
    def is_newer(self) -> bool:
        """By more than a patch release."""
        return _release(self.installed)[:2] > _release(self.supported)[:2]

    def require_version(self) -> None:
        if _release(self.installed) < _release(self.supported):
            raise self.moved("the losses are defined differently")

    def moved(self, what: str) -> ImportError:
        return ImportError(
            f"rlfuse supports {self.name} {self.supported}, and in the installed {self.name} "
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


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
