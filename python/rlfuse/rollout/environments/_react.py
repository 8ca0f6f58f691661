"""The ReAct convention: the model thinks, then names an action or gives its final answer."""

import re
from collections.abc import Sequence

from rlfuse.rollout._chat import Message

MAX_TURN_CHARS = 1_000_000  # the rest of a turn isn't searched

INSTRUCTIONS = (
    "Work on the task one step at a time. In each turn, reason briefly inside <think> and "
    "</think>, then give exactly one action inside <action> and </action>, and stop: its result "
    "comes in the next message. When nothing is left to do, give your final answer inside "
    "<response> and </response>."
)

_MARK = re.compile(r"<(action|act|response)>|(?<![^\s*])action:\**", re.IGNORECASE)
_FENCE = re.compile(r"```(?:\w*\n)?(.*?)```", re.DOTALL)


def read_turn(text: str) -> tuple[str, bool]:
    """Return the action or the final answer, and whether it is final.

    The first mark counts, since a model that runs on makes up what follows its action. Without a
    mark, the whole turn is the action, and the environment says what it makes of it.
    """
    spoken = text[:MAX_TURN_CHARS].rpartition("</think>")[2]
    mark = _MARK.search(spoken)
    if mark is None:
        return text.strip(), False
    rest = spoken[mark.end() :].strip()
    if mark[1]:
        return rest.partition(f"</{mark[1]}>")[0].strip(), mark[1].lower() == "response"
    if rest.startswith(("<action>", "<act>")):
        return rest.partition(">")[2].partition("</act")[0].strip(), False
    fence = _FENCE.match(rest)
    return (fence[1] if fence else rest.partition("\n")[0]).strip(), False


def first_messages(
    messages: Sequence[Message], observation: str, instructions: str = ""
) -> list[Message]:
    """Messages of one role are joined, as many chat templates insist that roles alternate."""
    result = list(messages)
    if instructions and result and result[0]["role"] == "system":
        result[0] = _extended(result[0], instructions)
    elif instructions:
        result.insert(0, {"role": "system", "content": instructions})
    if observation and result and result[-1]["role"] == "user":
        result[-1] = _extended(result[-1], observation)
    elif observation:
        result.append({"role": "user", "content": observation})
    return result


def _extended(message: Message, text: str) -> Message:
    return {**message, "content": f"{message['content'].rstrip()}\n\n{text}"}
