import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlfuse.rewards import exact, gsm8k, numeric


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7, or maybe 17", "7", 0),
        ("no idea", "0", 0),
        ("It costs $1,200.00!", "1200", 1),
        ("1200", "$1,200", 1),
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
    assert {numeric("", text, "1"), gsm8k("", text, "1")} <= {0, 1}


def test_tolerance_is_relative():
    assert [numeric("", text, "-200", tolerance=0.01) for text in ("-202", "-203")] == [1, 0]


def test_gsm8k_prefers_the_marked_number():
    texts = ("#### 72 after 2 months", "#### 5, not 72", "so 72 clips", "72 ####")
    assert [gsm8k("", text, "72") for text in texts] == [1, 0, 1, 0]


def test_exact():
    assert [exact("", text, "Paris") for text in (" Paris\n", "paris", "Paris.")] == [1, 0, 0]
