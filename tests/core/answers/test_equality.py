import random
import time
from fractions import Fraction

import pytest

from agentteam.core.answers import choices, equality, mathematics

pytestmark = pytest.mark.quick

GSM8K = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nThat makes 9 * 2 = $18.\n#### 18"


def matches(answer, reference, mode, options=()):
    return equality.grade(answer, [reference], mode, options) == "right"


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("18", GSM8K),
        ("$18.00", GSM8K),
        ("**18**", GSM8K),
        ("She makes $18 a day.", GSM8K),
        ("The answer is 18.", GSM8K),
        ("9 * 2 = 18\n#### 18", GSM8K),
        ("18 dollars", GSM8K),
        ("x = 18", GSM8K),
        (r"\$18", GSM8K),
        (18.0, GSM8K),
        ("1450000", "1 + 1\n#### 1,450,000"),
        ("1{,}450", "1450"),
        ("16", "016"),
        (16, "016"),
        ("016", "16"),
        ("000", "0"),
        (r"\boxed{016}", "16"),
        (r"Adding 7 and 9 gives $\boxed{16}$.", "16"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"-\dfrac{1}{2}", "-.5"),
        ("\u22121.5", "-1.5"),
        ("-$5", "$-5"),
        ("1e3", "1000"),
        ("25%", "25"),
        (r"60^\circ", "60"),
        ("12km", "12"),
        ("45 km/h", "45"),
        ("The answer is 42!", "42"),
        ("[42]", "42"),
        ("≈ 42", "42"),
        ("12 cm²", "12"),
        ("300 K", "300"),
        ("k = 1", "1"),
        (r"\frac12", "0.5"),
        ("1 000", "1000"),
        (r"1.5 \times 10^3", "1500"),
        ("$5M", "5,000,000"),
        ("2½", "2.5"),
        ("Take 3 from 9. So the answer is 6.", "6"),
    ],
)
def test_a_number_matches_however_it_is_spelled(answer, reference):
    assert matches(answer, reference, "number") is True


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("-1.5", "15"),
        ("-1.5", "1.5"),
        ("1.5", "15"),
        ("1,5", "15"),
        ("9", GSM8K),
        ("18 or 19", "18"),
        ("17 or 18", "18"),
        ("18 or nineteen", "18"),
        ("18, 19", "18"),
        ("18-19", "18"),
        ("18\n19", "18"),
        ("at least 18", "18"),
        ("not 18", "18"),
        ("it isn't 18", "18"),
        ("> 18", "18"),
        ("±18", "18"),
        ("18 million", "18"),
        ("18k", "18"),
        ("5 km", "5 miles"),
        ("The answer is 5. No, it is 6.", "5"),
        (r"\boxed{18} or \boxed{19}", "18"),
        (r"\boxed{19}, no: \boxed{18}", "18"),
        (r"\boxed{18} or 19", "18"),
        (r"19 or \boxed{18}", "18"),
        (r"-\boxed{18}", "18"),
        ("#### 19\n#### 18", "18"),
        (r"\sqrt{2}", "2"),
        ("sqrt(2)", "2"),
        (r"2\pi", "2"),
        ("2π", "2"),
        ("2x", "2"),
        ("2²", "2"),
        ("2½", "2"),
        ("5!", "5"),
        ("1/0", "1"),
        ("0.333", "1/3"),
        ("9007199254740993", "9007199254740992"),
        ("1e999999999", "1"),
        ("9" * 5000, "9"),
        ("", "0"),
        (None, "0"),
        (True, "1"),
        ("[18, 19]", "18"),
    ],
)
def test_another_number_or_a_hedge_is_wrong(answer, reference):
    assert matches(answer, reference, "number") is False
    assert matches(answer, reference, "auto") is False


@pytest.mark.parametrize(
    "answer",
    [
        "B",
        "b",
        "(B)",
        "B.",
        "B) Paris",
        "B. A city",
        "B)36",
        "B) E. coli",
        "B) Both A and C",
        r"That makes $\boxed{100}$. The answer is (B).",
        "**B**",
        "Answer: B",
        "The answer is (B).",
        r"\boxed{\text{B}}",
    ],
)
def test_a_choice_is_its_letter(answer):
    assert matches(answer, "B", "choice") is True
    assert matches(answer, "(C)", "choice") is False


@pytest.mark.parametrize(
    "answer",
    ["A or B", "A, B", "A/B", "AB", "(A) or (B)", "(A) (B)", "A) Rome or B) Paris", "A. Or maybe B", "A cat"],
)
def test_several_choices_are_wrong(answer):
    assert matches(answer, "A", "choice") is False


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("  new   YORK. ", "New York", True),
        ('"Paris"', "paris", True),
        (r"\boxed{\text{Paris}}", "Paris", True),
        ("**Answer:** Paris", "Paris", True),
        ("cafe\u0301", "café", True),
        (True, "Yes", True),
        (False, "yes", False),
        ("Paris or Rome", "Paris", False),
        ("not Paris", "Paris", False),
        ("-1.5", "15", False),
        ("C++", "C", False),
        ("x²", "x2", False),
        ("7", "007", False),
    ],
)
def test_text_is_compared_whole(answer, reference, expected):
    assert matches(answer, reference, "text") is expected


@pytest.mark.parametrize(
    ("reference", "mode"),
    [("Paris", "number"), ("3 or 4", "number"), ("1,5", "number"), ("2", "choice"), (" ", "text")],
)
def test_what_cannot_be_read_does_not_even_equal_itself(reference, mode):
    assert equality.equal(reference, reference, mode) is None


@pytest.mark.parametrize("mode", ["number", "math"])
@pytest.mark.parametrize(
    "answer",
    [
        *(
            "5 trillion",
            "$5M",
            "5 bn",
            "5 mln",
            "5 thirds",
            "5 sixteenths",
            "5 i",
            "5t",
            "5k",
            "5M",
            "5 squared",
            "5 and a half",
        ),
        *(r"\boxed{5} trillion", r"\boxed{5 \text{ trillion}}", "at least 5", "4 or 5", "5.0000001", "5√2"),
    ],
)
def test_words_or_symbols_that_change_a_number_are_never_dropped(answer, mode):
    assert not matches(answer, "5", mode)


@pytest.mark.parametrize(
    ("reference", "answer", "expected"),
    [
        (r"\dfrac{1}{7}", r"\frac{1}{7}", True),
        (r"35^\circ", "35", True),
        (r"3\sqrt{13}", "sqrt(117)", True),
        (r"\left( 3, \frac{\pi}{2} \right)", "(3, π/2)", True),
        (r"(2,\infty)", "x > 2", True),
        ("1,-2", "x = -2 or x = 1", True),
        ("2k+1", "1+2k", True),
        ("6 - 5i", "-5i+6", True),
        ("x^2+2x+1", r"It factors, so the result is $\boxed{(x+1)^2}$.", True),
        (r"\text{Evelyn}", "evelyn", True),
        (r"\frac{1}{12}", "0.08333333", True),
        (r"\frac{1}{3}", "0.333", False),
        ("(1,2)", "(2,1)", False),
        ("(1,2)", "[1,2]", False),
        ("1,-2", "1", False),
        ("east", "seat", False),
        ("10", "10 + c", False),
        (r"\sqrt{2} \cdot 10^{-9}", "0.000000002", False),
    ],
)
def test_mathematics(reference, answer, expected):
    assert matches(answer, reference, "math") is expected
    assert matches(reference, answer, "math") is expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [("A,C", True), ("C and A", True), ("(A), (C)", True), ("AC", True), ("A) x, C) y", True)]
    + [(answer, False) for answer in ("A", "A or C", "A, B, C")],
)
def test_several_letters_match_in_any_order(answer, expected):
    assert matches(answer, "A, C", "choice") is expected


def test_a_worked_solution_as_the_reference_stands_for_its_box():
    assert matches("49", r"Only $\boxed{49}$ leaves 1 when divided by 2, 3 or 4.", "math")


def test_known_options_settle_what_is_a_letter():
    options = ["A or B", "P", "Rome"]
    assert matches("B) P", "B", "choice", options)
    assert matches("rome", "C", "choice", options)
    assert not matches("B) Rome", "B", "choice", options)


def test_an_answer_that_the_mode_cannot_read_is_told_from_a_wrong_one():
    grades = [equality.grade(answer, ["4"], "number") for answer in ("4", "5", "a few", "")]
    assert grades == ["right", "wrong", "unreadable", "wrong"]


def test_a_bare_number_does_not_join_two_units():
    assert equality.pool(["5", "5 km", "5 miles", " ", "5.0 km"]) == [0, 0, 2, None, 0]


def spellings(value, draw):
    whole, over = value.numerator, value.denominator
    plain = [f"{whole}/{over}", rf"\frac{{{whole}}}{{{over}}}", rf"\dfrac{{{whole * 3}}}{{{over * 3}}}"]
    if 10**12 % over == 0:
        digits = whole * 10**12 // over
        decimal = f"{'-' * (digits < 0)}{abs(digits) // 10**12:,}.{abs(digits) % 10**12:012}".rstrip("0").rstrip(".")
        plain += [decimal, decimal.replace(",", ""), f"{digits}e-12", rf"{digits} \times 10^{{-12}}"]
    forms = ["{}", "**{}**", "${}$", r"\boxed{{{}}}", "The answer is {}.", "{} apples", "x = {}"]
    return draw.choice(forms).format(draw.choice(plain))


@pytest.mark.parametrize(("mode", "pairs"), [(None, 2000), ("text", 500), ("number", 2000), ("math", 60)])
def test_equality_is_symmetric_and_never_joins_different_numbers(mode, pairs):
    draw = random.Random(12)
    for _ in range(pairs):
        value = Fraction(draw.randint(-(10 ** draw.randint(1, 18)), 10**6), draw.choice([1, 1, 2, 3, 8, 1000, 10**9]))
        other = draw.choice([value, value, -value, value + 1, value * 10, value * 1000, value + Fraction(1, 10**9)])
        one, another = spellings(value, draw), spellings(other, draw)
        joined = bool(equality.equal(one, another, mode))
        assert joined == bool(equality.equal(another, one, mode)), (one, another)
        assert not joined or value == other, (one, another)
        assert joined or value != other or mode != "number", (one, another)


@pytest.mark.parametrize("mode", [None, "text", "number", "choice"])
def test_equality_is_symmetric_on_any_text(mode):
    draw, parts = random.Random(3), [*"AB15 ,.()$%/-", " or ", " km", "\\boxed{", "}", "The answer is ", "**", "\n"]
    for _ in range(3000):
        one, other = ("".join(draw.choices(parts, k=draw.randint(0, 4))) for _ in range(2))
        assert bool(equality.equal(one, other, mode)) == bool(equality.equal(other, one, mode)), (one, other)


@pytest.mark.parametrize(
    "piece", [r"So it is \boxed{1}. ", r"\boxed{", r"\text{", "The answer is ", "#### ", "1 ", "*"]
)
def test_reading_takes_linear_time(piece):
    def seconds(times):
        started = time.process_time()
        for mode in (None, "text", "number", "choice", "math"):
            equality.read(piece * times, mode)
        return time.process_time() - started

    assert seconds(12_000) < 40 * seconds(1_200) + 0.2  # a square would be 100 times


def test_many_equal_boxes_are_one_answer():
    assert matches(r"So it is \boxed{1}. " * 6000, "1", "number")


@pytest.mark.parametrize(
    ("reference", "mode", "right", "wrong"),
    [
        ("1200", "number", ["1,200", "$1200.00", "It is 1200?", "It is [1200]", 'It is "1200".'], ["12", "1200 or 5"]),
        ("1024", "number", ["2^{10}", r"So we get $\boxed{2^{10}}$."], ["2^9", "3 cats in 1024 houses"]),
        (GSM8K, "number", ["18 dollars"], ["9"]),
        ("18 apples", "number", ["18"], ["19 apples"]),
        ("($1,200)", "number", ["-1200", "-$1,200", "$(1,200)"], ["1200", "$1,200"]),
        ("0.25", "number", ["25%", "1/4"], ["0.25%", "25"]),
        ("25%", "number", ["25", "0.25", "25 percent"], ["0.25%", "2500"]),
        ("25", "number", ["25%"], ["2500%"]),
        ("B", "choice", ["B) Paris", "B-Paris", "B—Paris", "(b)", "It is B?"], ["A) Rome", "B or C", "B-cell", "B-C"]),
        ("A, C", "choice", ["C and A"], ["A"]),
        (r"\frac{3}{4}", "math", ["0.75", "3/4"], ["0.7"]),
        ("2x + 1", "math", ["1+2x"], ["2x - 1"]),
        ("(1, 2)", "math", ["(1,2)"], ["(2, 1)"]),
        ("Paris", "text", ["paris."], ["Paris or Rome"]),
        ("Apollo 11", "text", ["apollo 11"], ["11", "Chapter 11"]),
        ("12 Angry Men", "text", ["12 angry men"], ["12 Monkeys"]),
        ("2024-03-01", "text", ["1 March 2024", "March 1st, 2024", "1.3.2024"], ["2020", "2024-01-03", "1/3/2024"]),
        ("31/01/2024", "text", ["2024-01-31"], ["2024-01-30"]),
        ("1.200,5", "text", ["1200.5", "1.200,5", "1200,5"], ["1.2", "12005"]),
        ("500-", "text", ["-500"], ["500"]),
        ("\uff11\uff12", "number", ["12"], ["1"]),
        ("14:30", "text", ["14:30"], ["7:15"]),
        ("1.2.3", "text", ["1.2.3"], ["1.2"]),
        ("[1, 2, 3]", "text", ["[1,2,3]"], ["[3, 2, 1]"]),
        ("[5]", "text", ["[5]"], ["5"]),
        (r"C:\temp\new", "text", [r"c:\temp\new"], [r"C:\new\temp"]),
        ("C++", "text", ["c++"], ["C"]),
    ],
)
def test_the_reference_decides_the_mode_and_votes_agree_with_it(reference, mode, right, wrong):
    assert equality.mode_for(reference, "auto") == mode
    assert [answer for answer in right + wrong if matches(answer, reference, "auto")] == right
    if reference != GSM8K:
        assert [answer for answer in right if equality.pool([reference, answer]) != [0, 0]] == []


@pytest.mark.parametrize("mode", ["number", "math"])
def test_a_percentage_keeps_its_scale(mode):
    assert (matches("25%", "0.25", mode), matches("0.25%", "0.25", mode)) == (True, False)


def test_an_option_and_its_letter_are_one_vote():
    assert equality.pool(["Paris", "B", "B. Paris", "Rome"], options=["Rome", "Paris"]) == [0, 0, 0, 3]


@pytest.mark.parametrize("piece", ["'a' ", '"\\a', "(", "((a)", " abc", " ", "1,", "x+", "ab", "$ "])
def test_text_that_nearly_matches_a_pattern_is_given_up_quickly(piece):
    started = time.process_time()
    for text in (f"[{piece * 400}!", f"1{piece * 240}#", f"sqrt({piece * 240}"):
        choices.read_lists(text)
        equality.read(text, "number")
        equality.mode_for(text, "auto")
        mathematics._for_the_library(text)
    assert time.process_time() - started < 5  # backtracking through every split would never end
