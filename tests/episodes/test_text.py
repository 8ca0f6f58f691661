"""What is read from a model's text, and what is put between its turns."""

import json
import random

import pytest

from rlfuse.rollout._chat import Chat, ToolCall, write_call
from rlfuse.rollout._checkpoint import load_tokenizer
from rlfuse.rollout._episode import place_rewards
from rlfuse.rollout._replies import MAX_CALL_CHARS, find_parser, parse_hermes
from rlfuse.rollout.environments._actions import read_turn
from support.episodes import OWN, PLAIN, REWRITING, chat_tokenizer

CALL = ToolCall("add", {"a": 1, "b": "é"})
TOOLS = [{"type": "function", "function": {"name": "add"}}]
ASKED = [{"role": "user", "content": "Q"}]
RESULTS = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]


def test_hermes_calls_are_taken_out_and_malformed_ones_stay():
    broken = '<tool_call>{"name": "add", </tool_call>'
    text = f"First {write_call(CALL)}{broken}<tool_call>\n{write_call(CALL)} done"
    assert parse_hermes(text) == (f"First {broken}<tool_call>\n done", (CALL, CALL))


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[1]",
        '{"arguments": {}}',
        '{"name": 5}',
        '{"name": "a", "arguments": [1]}',
        '{"name": "a", "arguments": "{"}',
        '{"name": "a", "arguments": {"x": NaN}}',
        '{"name": "a", "arguments": {"x": 1e999}}',
        '{"name": "a", "arguments": {"x": "\\ud800"}}',
        '{"name": "a", "arguments": {"x": ' + "[" * 50 + "]" * 50 + "}}",
        "[" * 50_000,
        json.dumps({"name": "a", "arguments": {"x": "y" * MAX_CALL_CHARS}}),
    ],
    ids=lambda body: body[:40],
)
def test_what_is_not_a_call_stays_text(body):
    text = f"<tool_call>{body}</tool_call>"
    assert parse_hermes(text) == (text, ())
    assert find_parser("json")(body) == (body, ())


def test_other_formats():
    llama = '{"name": "add", "parameters": {"a": 1, "b": "é"}}'
    assert find_parser("json")(llama)[1] == (CALL,)
    own = find_parser(f"{OWN}:angle_calls")("so <<1+2>>")
    assert own[1] == (ToolCall("calculate", {"expression": "1+2"}),)


def test_the_parsers_take_any_text():
    pieces = ["<tool_call>", "</tool_call>", write_call(CALL), write_call(CALL, "json"), "{", '"']
    pieces += ["<act>", "</act>", "<action>", "<response>", "Action:", "</think>", "```", "\n", "a"]
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(10)))
        rest, calls = parse_hermes(text)
        assert len(calls) >= text.count(write_call(CALL))
        assert set(map(write_call, calls)) <= {write_call(CALL)}
        assert calls or rest == text
        assert read_turn(text)[0] in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" <action> get 4 stone </action>", "get 4 stone"),
        ("<act>look</act> Got it. <act>jump</act>", "look"),
        ("<act>look", "look"),
        ("Thought:\nhm\n\nAction:\ninventory\nInventory: empty", "inventory"),
        ("**Action:** click[buy]", "click[buy]"),
        ("Action: <act>look</act>", "look"),
        ("Action:\n```sql\nSELECT 1\nFROM t\n```", "SELECT 1\nFROM t"),
        (" a transaction: none ", "a transaction: none"),
        ("<search>b</search>", "<search>b</search>"),
        ("Thought: my next action: find wood\nAction: get wood", "get wood"),
        ("Thought: I tried\naction: look\nAction:\nmove up", "move up"),
        ("The best action: none yet. Action: look\nObservation: a\nAction: jump", "look"),
        ("One action: wait, but a better action: look", "look"),
        ("The action: in <action> tags.\n<action>look</action>", "look"),
        ("Action: look\n<response>done</response>", "look"),
        ("### Action 2: **go north**.", "go north"),
        ("Action: click[buy now]!", "click[buy now]"),
        ('Action: "get 1 oak log."', "get 1 oak log"),
        ("move left.", "move left"),
        ("Action: cd ..", "cd .."),
        ('Action: "a" or "b"', '"a" or "b"'),
        ("<act>x = 1\ny = 2.</act>", "x = 1\ny = 2."),
        ("An action: good. <answer> go north. </answer>", "go north"),
        ("<answer>Action: look</answer>", "look"),
    ],
)
def test_actions(text, expected):
    assert read_turn(text) == (expected, False)


def test_a_response_is_final():
    assert read_turn("So <response>42</response> <act>look</act>") == ("42", True)


@pytest.mark.parametrize(
    ("placement", "rewards", "expected"),
    [
        ("per_turn", [1, 0, 5], [0, 1, 0, 0, 0, 5]),
        ("last_token", [1, 0, 5], [0, 0, 0, 0, 0, 6]),
        ("uniform_positive", [1, 0, 5], [1, 1, 1, 1, 1, 1]),
        ("uniform_positive", [1, 0, -5], [0, 0, 0, 0, 0, -4]),
        ("discounted", [1, 0, 5], [6 / 16 / 2, 6 / 16 / 2, 6 / 8, 2, 2, 2]),
    ],
)
def test_placements(placement, rewards, expected):
    assert place_rewards(rewards, [2, 1, 3], placement, 0.5) == expected


@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
@pytest.mark.parametrize(("turn", "closing"), [("A</s>", ""), ("A", "</s>"), ("A<", "</s>")])
def test_the_template_closes_a_turn_unless_the_model_did(template, turn, closing):
    tokenizer = chat_tokenizer(template)
    replies = [{"role": "user", "content": "rlfuse0turn"}]
    tokens = Chat(tokenizer).after_turn([*replies, *ASKED], tokenizer(turn)["input_ids"], replies)
    assert tokenizer.decode(tokens) == f"{closing}\n<s>user:rlfuse0turn</s>\n<s>assistant:"


def test_a_template_with_tools_introduces_them_and_their_results():
    tokenizer = chat_tokenizer(
        "{% for t in tools or [] %}{{ t.function.name }}!{% endfor %}" + PLAIN
    )
    chat = Chat(tokenizer, tools=TOOLS)
    assert tokenizer.decode(chat.prompt(ASKED)) == "add!<s>user:Q</s>\n<s>assistant:"
    between = tokenizer.decode(chat.after_turn(ASKED, [tokenizer.eos_token_id], RESULTS))
    assert between == "\n<s>tool:1</s>\n<s>tool:2</s>\n<s>assistant:"


def test_smollm2_is_told_of_tools_and_grows_as_its_template_would():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat, call = Chat(tokenizer, tools=TOOLS), write_call(CALL)
    prompt, turn = chat.prompt(ASKED), tokenizer(call + "<|im_end|>")["input_ids"]
    grown = prompt + turn + chat.after_turn(ASKED, turn, RESULTS)
    text = tokenizer.decode(grown)
    assert '{"name": "add"}\nTo call one, write: <tool_call>' in text
    assert (
        "user\n<tool_response>1</tool_response>\n<tool_response>2</tool_response><|im_end" in text
    )
    function = {"name": "add", "arguments": json.dumps(CALL.arguments)}
    made = {"role": "assistant", "content": None, "tool_calls": [{"function": function}]}
    assert grown == chat.prompt([*ASKED, made, *RESULTS])


def test_a_tokenizer_without_a_template_is_refused():
    with pytest.raises(ValueError, match="need a tokenizer with a chat template"):
        Chat(chat_tokenizer(None))
