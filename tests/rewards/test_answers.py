"""Replies as models write them, against right answers as data sets write them."""

import pytest

from rlfuse.rewards import (
    calc_x,
    equivalent,
    exact,
    format,
    good_accuracy,
    gsm8k,
    numeric,
    with_reply,
)

GRADERS = [numeric, gsm8k, calc_x, exact, equivalent, good_accuracy]


def parsed(content="", opened=False, columns=None):
    parts = {"reasoning": "", "content": content, "tool_calls": [], "truncated": False}
    return with_reply(columns or {}, {**parts, "thinking_opened": opened})


@pytest.mark.parametrize("reward", GRADERS)
def test_reasoning_is_never_graded(reward):
    for text in (
        r"<think>Perhaps \boxed{6}. No.</think><answer>8</answer>",
        "#### 6\n### ANSWER: 6 ###</think>\n\n8",
        "<think><answer>6</answer></think><answer> 8",
        "<think>6</think>8<think>or 6</think>",
        "<reasoning>The answer is 6</reasoning><answer>8</answer> out of 6",
        "\u25c1think\u25b7The answer is 6\u25c1/think\u25b7<ANSWER>8</ANSWER> of 6",
        "[THINK]The answer is 6[/THINK]8<|reserved_6|>",
        "<|channel|>analysis<|message|>6<|end|><|start|>assistant<|channel|>final<|message|>8",
    ):
        assert [reward("", text, gold) for gold in "86"] == [1, 0], text
    for text in ("<think>maybe 7", r"<think>\boxed{7}</think>", "7<think>or not"):
        assert reward("", text, "7") == 0, text


@pytest.mark.parametrize("reward", GRADERS)
def test_parsed_parts_decide_and_a_tasks_columns_do_not(reward):
    assert reward("", "7", "7", parsed(opened=True)) == 0
    assert reward("", "7 ... 8", "8", parsed("8", columns={"content": "7"})) == 1
    assert reward("", "8", "8", {"content": "7", "reasoning": "8"}) == 1


def test_a_think_that_the_template_opened_counts_as_written():
    text = "Add them.</think><answer>4</answer>"
    assert [format("", text, "", parsed(opened=opened)) for opened in (True, False)] == [1, 0]
    assert format("", f"<think>{text}", "", parsed(opened=True)) == 0
    assert format("", text, "", parsed(opened=True), pattern="^<think>Add") == 1


NUMBERS = [  # a reply, its value, and a value that a careless reading gives
    (r"\boxed{12{,}400}", "12400", "400"),
    (r"$10,\!080$", "10080", "80"),
    (r"$1\,000\,000$", "1000000", "0"),
    (r"\boxed{12 400}", "12400", "400"),
    ("12\u202f400", "12400", "400"),
    (r"\frac{1}{2}", "0.5", "2"),
    (r"so $-\dfrac34$.", "-0.75", "34"),
    (r"\boxed{\frac{-3}{4}}", "-0.75", "4"),
    (r"\boxed{\frac{1.5}{3}}", "1/2", "3"),
    (r"\boxed{\frac{1{,}000}{8}}", "125", "8"),
    (r"\(2\frac{1}{2}\)", "2.5", "0.5"),
    ("2 1/2 cups", "2.5", "0.5"),
    ("2\xbd", "2.5", "2"),
    (r"-\$40", "-40", "40"),
    (r"\boxed{-\$1{,}200.50}", "-1200.5", "1200.5"),
    ("a change of \u2212\u20ac40", "-40", "40"),
    ("It is -US$40", "-40", "40"),
    ("It is **-5**.", "-5", "5"),
    ("$x = - 5$", "-5", "5"),
    (r"\boxed{- 5}", "-5", "5"),
    ("\u7b54\u6848\u662f-5", "-5", "5"),
    ("\u7b54\u3048\u306f\uff0d\uff15\u3067\u3059", "-5", "5"),
    ("\ub2f5\uc740-5", "-5", "5"),
    (r"$1.5 \times 10^{3}$", "1500", "3"),
    ("6.022\xd710\xb2\xb3", "6.022e23", "6.022"),
    (r"\boxed{2^{10}}", "1024", "10"),
    (r"$\sqrt{16}$", "4", "16"),
    (r"\boxed{10^{-7}}", "0.0000001", "0.0000002"),
    (r"It is $25\text{ cm}^2$.", "25", "2"),
    ("It is 25 m\xb2.", "25", "2"),
    (r"\boxed{30^\circ}", "30", "0"),
    (r"\boxed{\textbf{18}} after 2 days", "18", "2"),
    (r"\boxed{x = 4}", "4", "0"),
    (r"\boxed{60 \text{ km/h}}", "60", "0"),
    (r"\boxed{5}. No, wait: \boxed{7}", "7", "5"),
    (r"It is 7, to put in \boxed{}", "7", "0"),
    (r"\boxed{1 / 2}", "0.5", "2"),
    (r"$1 \over 4$", "0.25", "4"),
    (r"\boxed{-\left(\nicefrac{1}{2}\right)}", "-0.5", "0.5"),
    (r"$0.1\overline{6}$", "1/6", "6"),
    ("There are 2.5e3 of them", "2500", "2.5"),
    (r"\boxed{+3}", "3", "-3"),
    ("It is minus 5.", "-5", "5"),
    ("It is -R$ 40", "-40", "40"),
    ("CHF 1'200", "1200", "200"),
    (r"$2.5 \mathrm{~cm}$", "2.5", "2"),
    ("#### 2nd step\nSo there are 18.", "18", "2"),
    ("#### Step 2\nSo there are 18.", "18", "2"),
    ("#### 2. Add them\nSo there are 18.", "18", "2"),
    ("#### 2.1 Totals\nSo there are 18.", "18", "2.1"),
]


@pytest.mark.parametrize(("text", "right", "wrong"), NUMBERS)
def test_numbers_as_models_write_them(text, right, wrong):
    for reward in (numeric, gsm8k, equivalent):
        assert (reward("", text, right), reward("", text, wrong)) == (1, 0), reward


@pytest.mark.parametrize(
    "text",
    [
        *(rf"\boxed{{{x}}}" for x in (r"2\sqrt{2}", "x + 2", "2x", "1, 2", "1 + 1", r"2\pi")),
        r"$\boxed{1}$ or $\boxed{2}$",
        r"$\sqrt{2}$",
        r"$\binom{5}{2}$",
        r"$\frac{x}{2}$",
        "3^2",
        "(1/2)^2",
        "$9^{9^{9^{9^{2}}}}$",
    ],
)
def test_part_of_an_expression_is_not_its_value(text):
    assert numeric("", text, "2") == gsm8k("", text, "2") == 0


@pytest.mark.parametrize(
    "text",
    [
        "#### 18\n\n#### Check\n9 + 9, in 2 steps",
        "#### Step 1\n#### 18 eggs\nQuestion 2",
        "#### **$18** for 2",
        "#### Final Answer: 18 in 2 days",
        "#### Final Answer\n2 * 9 = 18",
        "#### 18 ####",
    ],
)
def test_gsm8ks_mark_among_headings(text):
    assert gsm8k("", text, "18") == 1


MATHS = [  # a right answer, another way to write it, and a wrong answer
    (r"\left( 3, \frac{\pi}{2} \right)", r"(3,\pi/2)", r"(\pi/2, 3)"),
    ("p - q", "-q + p", "q - p"),
    (r"\text{Evelyn}", "evelyn", "Carla"),
    (r"\text{(C)}", "C", "B"),
    (r"90^\circ", "90", "9"),
    (r"3\sqrt{13}", r"\sqrt{117}", "13"),
    ("6 - 5i", "-5i + 6", "6"),
    (r"(-\infty, 2) \cup (3, \infty)", r"(3,\infty)\cup(-\infty,2)", r"(3, \infty)"),
    (r"x \in [-2,7]", "[-2, 7]", "(-2, 7)"),
    (r"\begin{pmatrix} -1/3 \\ 2 \end{pmatrix}", r"\begin{pmatrix}-\frac13\\2\end{pmatrix}", "2"),
    (r"1 \pm \sqrt{19}", r"1+\sqrt{19}, 1-\sqrt{19}", r"1+\sqrt{19}"),
    ("1,-2", "-2, 1", "-2"),
    (r"\$32,\!348", "32348", "348"),
    (r"\frac{270}7\text{ degrees}", "270/7", "270"),
    (r"864 \mbox{ inches}^2", "864", "2"),
    (r"137 \frac{1}{2}", "137.5", "68.5"),
    ("52_8", "52_{8}", "53_8"),
    ("y = 2x + 3", "y = 3 + 2x", "3"),
    (r"\cot x", r"\frac{1}{\tan x}", r"\tan x"),
    (r"$\frac{3}{4}$", "0.75", "4"),
    ("$4 t$", "4t", "4"),
    ("$2 a b$", "2ba", "2"),
    ("$x=3$ or $x=5$", "x = 5, x = 3", "x = 5"),
    ("vertex $(1,2)$, focus $(3,4)$", "(1,2), (3,4)", "(3,4)"),
    (r"$x \geqslant 2$", r"x \ge 2", "x > 2"),
    (r"$\$ 1,250$", "1250", "250"),
    (r"$12.5 \%$", "12.5", "125"),
    (r"$2.5 \mathrm{~cm}$", "2.5", "2"),
    (r"$\varnothing$", r"\emptyset", "0"),
    (r"$\frac{1}{2}$ and 3", r"3, \frac12", r"\frac12"),
    (r"4 $\sqrt{2}$", r"\sqrt{32}", r"\sqrt{2}"),
    ("9 (apples)", "9 apples", "8 apples"),
    ("1/2 (cup)", "0.5", "2"),
    ("3:30 (p.m.)", "3:30 PM", "1:10"),
    ("5 hours 30 minutes", "5 Hours 30 Minutes", "30"),
    ("2024-01-02", "2024-01-02", "2024-02-01"),
    ("0.0000001", "10^{-7}", "0.0000002"),
    ("0", "0.0", "0.0000001"),
    (r"\frac{1}{2^{98}}", "2^{-98}", r"\frac{1}{2^{99}}"),
    ("(1, 0.0000001)", "(1, 10^{-7})", "(1, 0.0000002)"),
    ("x = 10^{-20}", r"x = \frac{1}{10^{20}}", "x = 10^{-21}"),
    ("2^{-80} x", r"\frac{x}{2^{80}}", "2^{-81} x"),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), MATHS)
def test_mathematics(gold, right, wrong):
    thought = rf"<think>\boxed{{{gold}}}</think>"
    for form in (r"So $\boxed{%s}$.", thought.replace("%", "%%") + "<answer>%s</answer>"):
        scores = [good_accuracy("", form % text, gold) for text in (gold, right, wrong)]
        assert scores == [1, 1, 0], form
    assert [equivalent("", f"The answer is {x}.", gold) for x in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    "text", ["It is $1.5 million.", r"\boxed{1.5 \text{ million km}}", "\u5171150\u4e07\u5143"]
)
def test_a_word_of_scale_may_be_the_questions_unit(text):
    unscaled = "1.5" if "million" in text else "150"
    for reward in (numeric, gsm8k, equivalent):
        assert [reward("", text, gold) for gold in ("1500000", unscaled, "1500")] == [1, 1, 0]


def test_a_choice_is_its_letter():
    right = ["B", "The answer is (B).", "Answer: **B) 12 cm**", r"\boxed{\text{B. Bo}}", "Option B"]
    wrong = ["A) B", "B) 12 or C) 13", "B or C", "Bo", "The answer is C. Not B"]
    assert [text for text in right + wrong if equivalent("", text, "B")] == right


def test_words_match_by_their_spelling():
    replies = ["no solution", r"\boxed{\text{No solution}}", "Answer: **no solution**.", "solution"]
    assert [equivalent("", text, "No Solution") for text in replies] == [1, 1, 1, 0]
    assert equivalent("", r"\boxed{silent}", "listen") == 0


def test_a_lone_answer_may_come_in_a_list():
    assert [reward("", "2", ["2"]) for reward in GRADERS] == [1] * len(GRADERS)
