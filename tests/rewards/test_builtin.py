import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlfuse.rewards import bleu, calc_x, exact, format, gsm8k, numeric


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or maybe 17", "7", 0),
        ("no idea", "0", 0),
        ("It costs $1,200.00!", "1200", 1),
        ("1200", "$1,200", 1),
        ("1000", "1,000", 1),
        ("7", "007", 1),
        ("1,2,3", "3", 1),
        ("x = -5", "-5", 1),
        ("x = -5", "5", 0),
        ("a loss of -$5", "-5", 1),
        ("9-5", "5", 1),
        ("about .5", "1/2", 1),
        ("so 2/3.", "2/3", 1),
        ("so 2/3.", "3", 0),
        ("1/0", "0", 0),
        ("Well...5", "5", 1),
        ("0.00001", "1e-05", 1),
        ("9007199254740993", "9007199254740992", 0),
        pytest.param("9" * 5000, "9", 0, id="thousands of digits"),
    ],
)
def test_numeric(text, gold, expected):
    assert numeric("", text, gold) == expected


@settings(deadline=None)
@given(st.text("0123456789,./-e$ #\u0663\u00b2") | st.text())
def test_any_text_gets_a_score(text):
    assert {numeric("", text, "1"), gsm8k("", text, "1"), calc_x("", text, "1")} <= {0, 1}


def test_tolerance_is_relative():
    assert [numeric("", text, "-200", tolerance=0.01) for text in ("-202", "-203")] == [1, 0]


def test_gsm8k_prefers_the_marked_number():
    texts = ("#### 72 after 2 months", "#### 5, not 72", "so 72 clips", "72 ####")
    assert [gsm8k("", text, "72") for text in texts] == [1, 0, 1, 0]


def test_exact():
    assert [exact("", text, "Paris") for text in (" Paris\n", "paris", "Paris.")] == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("6 * 4\n### ANSWER: 24 ### of 7", "24", 1),
        ("### ANSWER: 0.667 ###", "2/3", 1),
        ("### ANSWER: 0.68 ###", "2/3", 0),
        ("it is 24", "24", 1),
        ("### ANSWER: 25000 ###", "25_000", 1),
        ("### ANSWER: 25_000 ###", "25000", 1),
        ("### ANSWER: 0 ###", "25_000", 0),
        ("### ANSWER: sqrt(4) ###", "2", 1),
        ("### ANSWER: sqrt(4) ###", "4", 0),
        ("### ANSWER: 3*sqrt(2) ###", "4.24", 1),
        ("### ANSWER: (c) 12 ###", "C", 1),
        ("### ANSWER: B ###", "C", 0),
        ("### ANSWER: Cannot say ###", "C", 0),
    ],
)
def test_calc_x(text, gold, expected):
    assert calc_x("", text, gold) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>a\nb</think>\n<answer>4</answer>\n", 1),
        ("<answer>4</answer>", 0),
        ("So <think>a</think><answer>4</answer>", 0),
        ("<think>a</think>b<answer>4</answer>", 0),
        ("<think>a</think><answer>4</answer><answer>5</answer>", 0),
        ("<think><answer>a</think>4</answer>", 0),
    ],
)
def test_format(text, expected):
    assert format("", text, "") == expected


def test_format_with_a_pattern():
    assert [format("", text, pattern=r"a.*#### \d+$") for text in ("a\n#### 4", "a 4")] == [1, 0]
    with pytest.raises(ValueError, match="pattern must be"):
        format("", "", pattern="(")


def test_bleu():
    gold = "the cat sat on the red mat"
    assert bleu("", f"<think>A dog?</think><answer>{gold}</answer>", gold) == 1
    assert bleu("", "the cat sat on the", gold) == pytest.approx(math.exp(1 - 7 / 5))
    precisions = 6 / 7 * 5 / 6 * 4 / 5 * 3 / 4
    assert bleu("", "the cat sat on the red rug", gold) == pytest.approx(precisions**0.25)
    assert bleu("", f"<think>{gold}", gold) == bleu("", "no", gold) == 0
    assert bleu("", "Paris", ["Lutetia", "Paris"]) == bleu("", "a b", "ab", tokenize="char") == 1
    with pytest.raises(ValueError, match="tokenize must be"):
        bleu("", "a", "a", tokenize="spm")
