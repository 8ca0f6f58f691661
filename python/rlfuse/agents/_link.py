"""The line between the driver and a worker. Ray starts the worker, which then calls back.

A Ray call per attempt would cost as much CPU as all else together.
"""

import asyncio
import pickle
from dataclasses import dataclass, field
from typing import Any

SECRET_BYTES = 32
_LENGTH_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where the driver listens. It unpickles nothing from a peer that lacks the secret."""

    host: str
    port: int
    secret: bytes = field(repr=False)


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    data = pickle.dumps(message)
    writer.write(len(data).to_bytes(_LENGTH_BYTES) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """Raises `EOFError` or `OSError` once the other end has gone."""
    length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
    return pickle.loads(await reader.readexactly(length))
