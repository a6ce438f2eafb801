import pytest

from agentteam.answers.matching import matches, usable

GSM8K = "She sells 16 - 3 - 4 = <<16-3-4=9>>9 eggs.\nThat makes 9 * 2 = $18.\n#### 18"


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
        ([18], "18"),
    ],
)
def test_another_number_or_a_hedge_is_wrong(answer, reference):
    assert matches(answer, reference, "number") is False


@pytest.mark.parametrize(
    "answer",
    [
        "B",
        "b",
        "(B)",
        "B.",
        "B) Paris",
        "B. A city",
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
def test_an_unreadable_reference_grades_nothing(reference, mode):
    assert not usable(reference, mode)
    assert matches(reference, reference, mode) is None
