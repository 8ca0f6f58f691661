"""Replies in the forms of real model families."""

import pytest

from rlfuse.config import DataSection
from rlfuse.data import Task
from rlfuse.rollout import Chat, Completion, Prompter, ReplyParser
from rlfuse.rollout._chat import ToolCall, write_call
from support.episodes import OWN
from support.templates import TEMPLATES, family_tokenizer

ASKED = [{"role": "user", "content": "What is 2 plus 0?"}]
PROPERTIES = {"a": {"type": "integer"}, "zip": {"type": "string"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["a"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "add", "description": "Sums it", "parameters": PARAMETERS},
    }
]
ADD = ToolCall("add", {"a": 2})
HERMES = write_call(ADD)
RESULT = {"role": "tool", "name": "add", "content": "the result"}
UNREADABLE = ("deepseekv4", "inkling", "mistral_large", "mistral_medium", "muse", "olmo3_instruct")


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def read(name, text, *, tools=(), tags=(), ends=(), tokenizer=None, **options):
    tokenizer = tokenizer or family_tokenizer(name, *tags)
    chat = Chat(tokenizer, tools=tools, **options)
    ends = tokenizer.convert_tokens_to_ids(list(ends))
    completion = Completion(encode(tokenizer, text))
    return ReplyParser(tokenizer, ends, chat).parse(chat.prompt(ASKED), completion)


def templates_own(tokenizer, call):
    """Return the prompt, the turn that makes the call, and all the text up to the next turn."""

    def render(*messages, going_on):
        return tokenizer.apply_chat_template(
            [*ASKED, *messages], tools=TOOLS, add_generation_prompt=going_on, tokenize=False
        )

    made = {"id": "abcdefghi", "type": "function", "function": vars(call)}
    turn = {"role": "assistant", "content": "", "tool_calls": [made]}
    text = render(turn, going_on=False).rstrip()
    # Olmo's template ends the last turn of a conversation in another way than the rest.
    ids = encode(tokenizer, text.replace("</function_calls></s>", "</function_calls><|im_end|>"))
    pairs = enumerate(zip(ids, prompt := encode(tokenizer, render(going_on=True)), strict=False))
    start = next((place for place, (one, other) in pairs if one != other), len(prompt))
    whole = render(turn, {**RESULT, "tool_call_id": "abcdefghi"}, going_on=True)
    return ids[:start], ids[start:], whole


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_shows_tools_and_results_and_its_call_is_read_or_refused(name):
    tokenizer = family_tokenizer(name)
    chat, call = Chat(tokenizer, tools=TOOLS), ToolCall("add", {"a": 2, "zip": "75001"})
    prompt = chat.prompt(ASKED)
    assert "Sums it" in tokenizer.decode(prompt)
    assert ASKED[0]["content"] in tokenizer.decode(prompt)
    start = "</think>" if tokenizer.decode(prompt).rstrip().endswith("<think>") else ""
    turn, whole = encode(tokenizer, f"{start}{write_call(call)}</s>"), None
    if chat.written_call() and chat.introduces_tools:
        prompt, turn, whole = templates_own(tokenizer, call)

    between = chat.after_turn(ASKED, turn, [RESULT])
    assert "the result" in tokenizer.decode(between)
    assert whole is None or whole.endswith(tokenizer.decode(turn[-12:] + between))
    # So too after two calls that a user's own parser found, and after an earlier such turn.
    history = [*ASKED, {"role": "assistant", "content": tokenizer.decode(turn)}, RESULT]
    results = [{**RESULT, "content": "one result"}, {**RESULT, "content": "another"}]
    between = tokenizer.decode(chat.after_turn(history, encode(tokenizer, "<<2>>"), results))
    assert [between.count(text) for text in ("the result", "one result", "another")] == [0, 1, 1]

    if name.startswith(UNREADABLE) or name in ("lfm2", "lfm2_v3"):
        with pytest.raises(ValueError, match=r"set tools\.format"):
            ReplyParser(tokenizer, turn[-1:], chat)
        return
    reply = ReplyParser(tokenizer, turn[-1:], chat).parse(prompt, Completion(turn))
    assert (reply.calls, reply.content, reply.reasoning) == ((call,), "", "")


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_keeps_the_prompt_and_its_reasoning_out_of_the_content(name):
    tokenizer = family_tokenizer(name)
    prompter = Prompter(tokenizer, DataSection())
    prompt = prompter.encode(Task(prompt=tuple(ASKED), answer="2"))
    assert ASKED[0]["content"] in tokenizer.decode(prompt)
    parser = ReplyParser(tokenizer, [], prompter.chat)
    opened = tokenizer.decode(prompt).rstrip().endswith("<think>")
    start = "" if opened else "<think>"
    for text, content in [("Maybe 7.</think>2</s>", "2"), ("Maybe 7.", "")]:
        reply = parser.parse(prompt, Completion(encode(tokenizer, start + text)))
        assert (reply.reasoning, reply.content) == ("Maybe 7.", content)
        assert (reply.text, reply.thinking_opened) == (start + text.removesuffix("</s>"), opened)


@pytest.mark.parametrize(
    ("name", "thinking", "answering"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("diffusion_gemma", "<|channel>thought\n", "<channel|>"),
        ("mistral_medium_3_5", "[THINK]", "[/THINK]"),
        ("inkling", "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        ("muse_spark", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
    ],
)
def test_reasoning_in_other_tags(name, thinking, answering):
    done, cut = read(name, f"{thinking}7?{answering}2</s>"), read(name, f"{thinking}7?")
    assert (done.reasoning, done.content, cut.reasoning, cut.content) == ("7?", "2", "7?", "")
    assert read(name, "2").content == "2"


def test_a_prompt_may_open_reasoning_with_words_or_in_another_tag():
    def ending_in(name, prefill):
        more = f"{{% if add_generation_prompt %}}{prefill}{{% endif %}}"
        return family_tokenizer(name, template=TEMPLATES[name].rstrip() + more)

    for tokenizer in ending_in("qwen2", "<think>Let me"), ending_in("inkling", ""):
        tokenizer.response_template = {
            "fields": {"thinking": {"open": "<|message_model|>", "close": "!"}, "content": {}}
        }
        assert read(None, " guess 7", tokenizer=tokenizer).content == ""
    assert read(None, "7!2", tokenizer=tokenizer).content == "2"


@pytest.mark.parametrize("tool_format", ["auto", "hermes"])
@pytest.mark.parametrize(
    ("name", "start"), [("qwen3", "<think>"), ("qwen3_thinking_2507", ""), ("smollm2", "<think>")]
)
def test_reasoning_runs_no_tool(name, start, tool_format):
    def found(text):
        reply = read(name, start + text, tools=TOOLS, tool_format=tool_format)
        return reply.calls, reply.content

    assert found(f"Try {HERMES}? No.</think>4") == ((), "4")
    assert found(f"Try {HERMES}") == ((), "")
    assert found(f"Try {HERMES}?</think>So {HERMES}") == ((ADD,), "So")


XML = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
LLAMA = '{"name": "add", "parameters": {"a": 2}}'


@pytest.mark.parametrize(
    ("name", "text", "calls", "content"),
    [
        ("qwen3", f"A{HERMES}B{HERMES}C", 2, "ABC"),
        ("qwen3", f"<tool_call>{{</tool_call>{HERMES}", 1, "<tool_call>{</tool_call>"),
        ("qwen3", "<tool_call>[1]</tool_call>", 0, None),
        ("qwen3", HERMES.replace("2", "NaN"), 0, None),
        ("qwen3", HERMES.replace("2", "[" * 5000), 0, None),
        ("qwen3", HERMES.removesuffix("</tool_call>"), 0, None),
        ("qwen3_coder", f"{XML}\n{XML}", 2, ""),
        ("qwen3_coder", XML[:45], 0, None),
        ("nemotron_3_nano", f"Maybe {XML}", 0, ""),
        ("glm5", "Maybe <tool_call>add</tool_call>", 0, ""),
        ("llama3_1", f"<|python_tag|>{LLAMA}<|eom_id|>", 1, ""),
        ("lfm2_2_5", "Take f(1), f(2), f(3).", 0, None),
        ("lfm2_2_5", "<|tool_call_start|>[add(a=2), add(a=2)]<|tool_call_end|>", 2, ""),
    ],
    ids=lambda value: str(value)[:24],
)
def test_only_whole_calls_count(name, text, calls, content):
    reply = read(name, text + "</s>", tools=TOOLS)
    assert (reply.calls, reply.content) == ((ADD,) * calls, text if content is None else content)


def test_tags_that_are_special_tokens_stay_and_end_and_padding_tokens_go():
    tags = ("<think>", "</think>", "<answer>", "</answer>")
    text = "<think>Add.</think><answer> 4</answer>"
    reply = read("qwen2", f"<pad>{text}<|im_end|>", tags=tags, ends=["<|im_end|>"])
    assert (reply.text, reply.content) == (text, "<answer> 4</answer>")


def test_an_edited_template_is_read_as_its_family():
    tokenizer = family_tokenizer(None, template="{# tuned #}" + TEMPLATES["qwen3_coder"])
    assert read(None, XML, tools=TOOLS, tokenizer=tokenizer).calls == (ADD,)


def test_a_tokenizers_own_response_template_comes_first():
    tokenizer = family_tokenizer("mistral_medium_3_5")
    calls = {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>\w+)\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\]|</s>)",
        "repeats": True,
        "content": "json",
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    }
    tokenizer.response_template = {"fields": {"tool_calls": calls, "content": {}}}
    reply = read(None, '[TOOL_CALLS]add[ARGS]{"a": 2}</s>', tools=TOOLS, tokenizer=tokenizer)
    assert (reply.calls, reply.content) == ((ADD,), "")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral_medium_3_5", "[THINK]<<1>>[/THINK]<<[ARGS]>>"),
        ("gptoss", "<|channel|>analysis<|message|><<1>><|end|><|start|>assistant <<[ARGS]>>"),
    ],
)
def test_a_users_parser_sees_special_tokens_but_no_reasoning(name, text):
    reply = read(name, text, tools=TOOLS, tool_format=f"{OWN}:angle_calls")
    assert reply.calls == (ToolCall("calculate", {"expression": "[ARGS]"}),)
