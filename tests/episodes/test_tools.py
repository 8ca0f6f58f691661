import math
import os
import signal
import sys
from contextlib import ExitStack, closing
from importlib.util import find_spec

import pytest

from rlfuse.config import RewardSection
from rlfuse.rollout._chat import ToolCall, write_call
from rlfuse.rollout._reward import make_reward
from support.episodes import (
    OWN,
    SUPPORT,
    chat_tokenizer,
    has_ended,
    interaction_of,
    play,
    said,
    saying,
    scripted_worker,
    wait_until,
)
from support.servers import serving_app

pytestmark = pytest.mark.skipif(
    find_spec("mcp_server_calculator") is None, reason="needs mcp-server-calculator"
)

CALCULATOR = [sys.executable, "-m", "mcp_server_calculator"]
UNRULY = [sys.executable, str(SUPPORT / "tool_server.py")]


def call(name, /, **arguments):
    return write_call(ToolCall(name, arguments))


def calculate(expression):
    return call("calculate", expression=expression)


@pytest.fixture(scope="module")
def calculator():
    with interaction_of(tools={"command": CALCULATOR}, timeout=5) as interaction:
        yield interaction


def test_the_calculator_answers_and_the_final_turn_is_scored(calculator):
    turns = calculate("347*29") + calculate("1/4"), "### ANSWER: 10063 ###"
    right, wrong = saying(*turns, answer="10063"), saying(*turns, answer="2/3")
    with closing(make_reward(RewardSection(name="calc_x"), [right], [wrong])) as reward:
        worker = scripted_worker(calculator, reward)
        one, other = play(worker, right, wrong)
    assert said(one, "tool") == ["10063", "0.25"]
    assert (one.reward, other.reward, one.truncated) == (1, 0, False)
    assert (one.metrics["tools/calls"], one.metrics["tools/errors"]) == (2, 0)
    assert sum(one.segments[0].sampled) == len("".join(turns)) + 2
    (tool,) = calculator.chat_options["tools"]
    assert tool["function"]["parameters"]["required"] == ["expression"]


def test_a_malformed_call_stays_text_and_is_trained_on(calculator):
    broken = '<tool_call>{"name": "calculate", "arguments": {</tool_call>'
    (one,) = play(scripted_worker(calculator), saying(broken))
    assert (one.text, one.error, one.metrics["tools/calls"]) == (broken, None, 0)
    assert sum(one.segments[0].sampled) == len(broken) + 1


def test_the_model_reads_the_errors_that_it_caused(calculator):
    turn = calculate("1/0") + call("calculate", sum="1") + call("abacus")
    (one,) = play(scripted_worker(calculator), saying(turn, "Sorry"))
    expected = ["division by zero", "expression", "no tool abacus. The tools are: calculate"]
    for result, part in zip(said(one, "tool"), expected, strict=True):
        assert part in result
    assert (one.error, one.metrics["tools/errors"]) == (None, 3)


def test_a_call_that_hangs_the_calculator_costs_no_other_episode(calculator):
    good = saying(calculate("1+1"), calculate("2+2"), "Done")
    played = play(scripted_worker(calculator), good, saying(calculate("9**9**9")), good, good)
    hung = played.pop(1)
    assert hung.error == "the tool calculate didn't answer within episode.timeout=5 s"
    assert math.isnan(hung.reward)
    assert [said(one, "tool") for one in played] == [["2", "4"]] * 3


def test_one_server_lasts_until_it_dies():
    def pids(played):
        assert [one.error for one in played] == [None] * len(played)
        (pid,) = {int(text) for one in played for text in said(one, "tool")}
        return pid

    ask = saying(call("pid"), "Done")
    with interaction_of(tools={"command": UNRULY}) as interaction:
        worker = scripted_worker(interaction)
        first = pids(play(worker, ask, count=3) + play(worker, ask))
        killer, *others = play(worker, saying(call("die")), ask, ask)
        assert killer.error == "the tool server died in a call of die"
        assert [one.error for one in others] == [None, None]

        os.kill(second := pids(play(worker, ask)), signal.SIGKILL)
        wait_until(lambda: has_ended(second))
        third = pids(play(worker, ask))
    assert len({first, second, third}) == 3
    wait_until(lambda: has_ended(third))


def test_concurrent_calls_and_the_servers_variables(monkeypatch):
    monkeypatch.setenv("WANTED", "yes")
    monkeypatch.setenv("UNWANTED", "yes")
    turn = call("meet") + call("variable", name="WANTED") + call("variable", name="UNWANTED")
    with interaction_of(
        tools={"command": UNRULY, "concurrency": 2, "pass_env": ["WANTED"]}
    ) as interaction:
        played = play(scripted_worker(interaction), saying(turn, "Done"), count=2)
    assert [said(one, "tool") for one in played] == [["met", "yes", "unset"]] * 2


def adder():
    from mcp.server.fastmcp import Context, FastMCP

    server = FastMCP("adder", log_level="CRITICAL")

    @server.tool()
    def pid(context: Context) -> str:
        return context.request_context.request.headers["authorization"]

    @server.tool()
    def add(a: int, b: int) -> int:
        return a + b

    return server.streamable_http_app()


@pytest.fixture(scope="module")
def several():
    with serving_app(adder()) as url, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKEN", "secret")
        servers = {"own": {"command": UNRULY}, "web": {"url": f"{url}/mcp", "token_env": "TOKEN"}}
        with interaction_of(tools={"servers": servers}) as interaction:
            yield scripted_worker(interaction)


def results(worker, turn):
    (one,) = play(worker, saying(turn, "Done"))
    assert (one.error, one.text) == (None, "Done")
    return said(one, "tool")


def test_servers_on_stdio_and_http_work_together(several):
    turn = call("add", a=1, b="2") + call("web_pid") + call("own_pid") + call("pid")
    total, token, pid, unknown = results(several, turn)
    assert (total, token, pid.isdecimal()) == ("3", "Bearer secret", True)
    assert unknown.startswith("There is no tool pid.")


def test_resources_and_structured_content_reach_the_model_once(several):
    turn = call("report") + call("evens", below=3) + call("evens", below=0)
    report, some, none = results(several, turn)
    assert report.splitlines() == [
        "Found",
        "[resource, file:///a.txt]",
        "its text",
        "[resource, file:///b, a/b]",
        "[resource_link, file:///c, c]",
        '{"hits": 3}',
    ]
    assert (some, none) == ("0\n2", '{"result": []}')


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        (call("add", a="one", b=2), "valid integer"),
        (call("add", a=1), "required"),
        (write_call(ToolCall("add", [1, 2])), "must be an object"),
        (write_call(ToolCall("add", "1+2")), "must be an object"),
        (call("careless", count="x"), "count: 'x' is not of type 'integer'"),
    ],
)
def test_the_model_reads_that_its_arguments_fail_the_schema(several, turn, error):
    (result,) = results(several, turn)
    assert error in result


def test_an_http_server_may_go_and_come_back():
    with ExitStack() as stack:
        with serving_app(adder()) as url:
            tools = {"servers": {"web": {"url": f"{url}/mcp"}}}
            worker = scripted_worker(stack.enter_context(interaction_of(tools=tools)))
        port = int(url.rpartition(":")[2])
        with serving_app(adder(), port):
            assert results(worker, call("add", a=1, b=2)) == ["3"]
        (one,) = play(worker, saying(call("add", a=1, b=2)))
        assert f"didn't answer at {url}/mcp" in one.error
        with serving_app(adder(), port):
            assert results(worker, call("add", a=2, b=2)) == ["4"]
    with (
        pytest.raises(ValueError, match=r"servers\.web: .*connection"),
        interaction_of(tools=tools),
    ):
        pass


def test_the_calculator_takes_pythons_notation(calculator):
    turn = calculate("25_000 + 1") + calculate("sqrt(4)")
    assert results(scripted_worker(calculator), turn) == ["25001", "2.0"]


def test_a_format_and_a_prompt_of_ones_own():
    tools = {"command": CALCULATOR, "format": f"{OWN}:angle_calls", "prompt": "Use {tools}!"}
    with interaction_of(tools=tools) as interaction:
        worker = scripted_worker(interaction)
        (one,) = play(worker, saying("<<6*7>>", "42"))
    assert said(one, "tool") == ["42"]
    text = chat_tokenizer().decode(list(one.segments[0].tokens))
    assert text.startswith('<s>system:Use {"name": "calculate", "description": "Calculates')


@pytest.mark.parametrize(
    ("code", "seconds", "message"),
    [
        ("raise SystemExit('no licence')", 60, "didn't start.*its output ends: no licence"),
        ("import time; time.sleep(60)", 0.5, "didn't start within episode.start_timeout=0.5 s"),
    ],
)
def test_a_server_that_does_not_start(code, seconds, message):
    tools = {"command": [sys.executable, "-c", code]}
    with (
        pytest.raises(ValueError, match=message),
        interaction_of(tools=tools, start_timeout=seconds),
    ):
        pass
