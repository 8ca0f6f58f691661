from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import sympy

from rlfuse.rewards import good_accuracy
from rlfuse.rewards._maths import without_eval


@pytest.mark.parametrize(
    ("text", "gold", "expected"),
    [
        (r"So \boxed{\frac{1}{2}}", "0.5", 1),
        ("The answer is 0.5", r"\frac{1}{2}", 1),
        ("The answer is 1/3", "0.333333", 1),
        ("The answer is -2/3", "-2/3", 1),
        ("It is 1000.", "1,000", 1),
        ("It is 7.", "007", 1),
        ("It is 18.", "$18", 1),
        ("It is 18.", "18 dollars", 1),
        ("It is 0.001", "1e-3", 1),
        (r"\boxed{50\%}", "50%", 1),
        ("$1 + 2x$", "2x + 1", 1),
        ("It is 2", "2x + 1", 0),
        ("It is 2", "2abc", 0),
        (r"\boxed{2\sqrt{2}}", r"Thus $\boxed{\sqrt{8}}$.", 1),
        (r"\boxed{(1, 2)}", "(1,2)", 1),
        (r"\boxed{C}", "C", 1),
        ("$(x+1)^2$", "x^2 + 2x + 1", 1),
        (r"$\sin(x)^2 + \cos(x)^2$", "1", 1),
        (r"$\sum_{n=0}^{\infty} \frac{1}{2^n}$", "2", 1),
        (r"\boxed{0.6}", "0.5", 0),
        ("", "0", 0),
    ],
)
def test_math_verifys_verdict(text, gold, expected):
    assert good_accuracy("", text, gold) == expected


def test_a_wrong_answer_pays_for_its_repetition():
    text = "a b c d A B C D a b"  # seven 4-grams, four of them distinct
    assert good_accuracy("", text, "1") == pytest.approx(0.1 * -0.5 * 3 / 7)
    options = {"penalty_scale": 1, "max_penalty": -2, "ngram_size": 1}
    assert good_accuracy("", text, "1", **options) == pytest.approx(-2 * 6 / 10)
    assert good_accuracy("", text, "1", penalty_scale_factor=1) == pytest.approx(-0.5 * 3 / 7)
    assert good_accuracy("", "a a a", "1") == 0
    assert good_accuracy("", f"{text} so 1", "1") == 1


@pytest.mark.parametrize(
    "gold", ["", "n/a", "see the figure", "???", r"\frac{1}{", r"$\frac{$", r"\frac{1}"]
)
def test_an_unreadable_gold_answer_is_never_matched(gold):
    with pytest.raises(ValueError, match="can't read the right answer"):
        good_accuracy("", gold, gold)


@pytest.mark.parametrize("option", [{"penalty_scale": -1}, {"max_penalty": 1}, {"ngram_size": 0}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        good_accuracy("", "1", "1", **option)


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(good_accuracy, "", "1/4", "0.25").result(60) == 1


def test_sympy_evaluates_no_text_as_code_meanwhile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "open('ran','w').close()"
    with without_eval(), pytest.raises(ValueError, match="not arithmetic"):
        sympy.simplify(code)
    n = sympy.Symbol("n")
    series = sympy.Sum(sympy.Symbol(code) ** n / sympy.factorial(n), (n, 0, sympy.oo))
    with without_eval(), suppress(TypeError):  # it has no numeric value
        series.evalf()
    for form in (r"\boxed{%s}", r"$\text{%s}$", r"$\frac{d}{d\text{%s}} x$", "answer: 1+%s"):
        assert good_accuracy("", form % code, "x + 3") == 0
    assert not (tmp_path / "ran").exists()

    for unguarded in (lambda: sympy.sympify(code), series.evalf):  # as it was, for others
        with suppress(TypeError):
            unguarded()
        (tmp_path / "ran").unlink()
