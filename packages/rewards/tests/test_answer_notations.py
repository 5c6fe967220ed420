"""For each solution, what an honest model writes and what a policy must not be paid for."""

import re

import pytest

from grpokit_rewards import answer_reward

RIGHT = {
    "7": [
        *("3 + 4 = 7", "3+4=7", "3 + 4 = 7!", "The sum of 3 and 4 is 7.", "7", "+7", "07", "7.00", "(7)", '"7"'),
        *("The answer is 7!", "#### 7!", "<answer>7!</answer>", "7th", "x = 7", "7 is the answer"),
        *("The answer is 3 + 4 = 7.", "The answer to 3 + 4 is 7.", "Answer: 3 apples plus 4 apples is 7 apples"),
        *("- 7 apples", "答案是7。", "It is 7 😀", "3 + 4 = 7\n7", "A: 7!", "(so we get 7)", "Total:7", "about ~7"),
    ],
    "18": [
        *("The answer is 18. That took 3 steps.", "The answer is 18, which took 3 steps.", "Answer: 18\nTook 3 steps"),
        *("The answer is 18 eggs in 3 days", "The answer is 18 because 9 + 9 is 2 nines.", "The answer is 18 (9 * 2)."),
        *("**18**", "*18*", "`18`", "**Answer:** 18\n\nIn 2 steps.", "**Final Answer**\n\n18\n\nIn 2 steps."),
        *("Answer: She makes **$18** in 3 days.", "$18", "€18", "$18$", "18kg", "18 cm^2", "18 m²", "18°", "$18/hour"),
        *("The answer is 18, not 19.", "The number who did not come is 18", "at least 18"),
        *("The answer is 20. Wait, 9 * 2 = 18.", "The answer is 20.\nSo the final answer is 18.", "an 18-year-old"),
        *("Answer: 16 - 7 = 9 eggs.\n9 * 2 = 18", "Answer:\n1. Take 9.\n2. Double it to get 18.", "<answer>18"),
        *("It takes 1080 minutes, or 18 hours.", "\\boxed{18} \\boxed{18}"),
        *("9 * 2 = $<<9*2=18>>18", "\\boxed{\\textbf{18}}", "\\boxed{x = 18}", "\\boxed{18^\\circ}", "18%"),
        *("\\[\n9 \\times 2 = 18\n\\]", "\\boxed{18\\,\\text{cm}^2}", "The answer is: \\(18\\). In 2 steps."),
        *("Answer: She has 9 pairs. So she has 18.", "The answer is 18 eggs for the day. Check: 18 / 2 = 9"),
        *("#### Step 2\n\\boxed{18}", "#### Step 2: add\n9 + 9 = 18\n#### 18", "<answer>\\boxed{18}</answer>"),
        *("One side is \\boxed{9}. Both sides make \\boxed{18}.", "Answer: I add them.\nShe has 18."),
        *("<answer>9 eggs at $2 each gives $18</answer>", "I check if it fits so the answer is 18"),
    ],
    "8": ["2^3", "2**3", "2³", "The answer is $2^{3}$.", "sqrt(64)", "√64", "\\boxed{\\sqrt[3]{512}}"],
    "3 million dollars": ["$3,000,000"],
    "5 m^2": ["5", "\\boxed{5 \\text{ m}^2}"],
    "3": [
        *("He can go 21 / 7 = 3 times.", '{"answer": 3, "steps": 2}', '{"answer": "3"}', "It's 3 - easy", "US$3"),
        *(
            "1 + 2 -> 3",
            "\\begin{align*} x &= 1 + 2 \\\\ &= 3 \\end{align*}",
        ),
    ],
    "2000000": ["The answer is 2 million."],
    "120": ["\\boxed{5!}", "\\boxed{n = 5!}"],
    "3.5": ["3 1/2", "3½", "\\boxed{3\\frac{1}{2}}", "7/2", "7 / 2", "\\dfrac72", "3.5 or 7/2", "350%"],
    "-3.5": ["-3 1/2", "\\boxed{-3\\tfrac{1}{2}}", "\\frac{-7}{2}", "\\boxed{- \\frac{7}{2}}"],
    "-4": ["\N{MINUS SIGN}4", "\N{EN DASH}4", "-$4", "$-4", "negative 4", "1 - 5 = -4", "**-4**", "\\boxed{- 4}"],
    "5000000": ["5 million", "$5 million", "5,000,000", "5 000 000", "5e6", "5 x 10^6", "5 \\times 10^{6}"],
    "5 million": ["5000000", "\\boxed{5\\text{ million}}"],
    "0.25": ["25%", "25 percent", ".25", "¼", "2.5e-1", "0.25 or 25%", "2^-2", "\\boxed{\\frac{1}{2^2}}"],
    "25%": ["25", "0.25", "25 %", "1/4"],
    "5 km": ["5", "5km", "It is 5 km."],
    "2^{10}": ["It is 1024.", "\\boxed{4^5}"],
    "007": ["007", "The code is 007."],
    "Paris": [
        *("The answer is Paris.", "**Paris**", 'Answer: "Paris"', "The capital of France is Paris.", "It's Paris!"),
        *(
            "The answer is Paris. It lies on the Seine.",
            "The answer is Paris, because it is.",
            "\\boxed{\\text{Paris}}",
        ),
        *(
            "Let me think.\n\nParis",
            "The answer is Paris, not Lyon.",
            '{"answer": "Paris"}',
            "Answer: The answer is Paris.",
        ),
    ],
    "St. Louis": ["The answer is St. Louis."],
    "2020-01-05": ["The date is 2020-01-05."],
    "3:30 pm": ["The answer is 3:30 PM."],
    "B": [
        *("The answer is B", "b", "(B)", "B.", "B) Paris", "B. Paris", "**B**", "Option B"),
        *("The correct option is (B) Paris.", "A is wrong. The answer is B, because C is too.", "\\boxed{\\text{(B)}}"),
        *("Answer: B\n\nA) is wrong.", "I think it is B.", "Answer: B - Paris", "The answer is B, Paris."),
    ],
    "(C)": ["Answer: C"],
    "yes": ["Yes.", "Yes, there is no doubt.", "The answer is yes", "**Yes**", "True", "Yes because it is"],
    "False": ["No, it is not.", "The statement is false."],
    "\\sqrt{2}": ["sqrt(2)", "The answer is √2.", "It is \\(2^{1/2}\\)", "\\boxed{\\sqrt2 \\text{ cm}}"],
    "2\\pi": ["2 pi", "The answer is 2π. That took 3 steps."],
    "(x+1)^2": ["x**2 + 2*x + 1", "x² + 2x + 1", "Take $x$. " + "And so on. " * 9 + "We get $x^2+2x+1$."],
    "1, 2": ["\\boxed{2} and \\boxed{1}", "The answer is $1$ and $2$."],
    "2t": ["\\boxed{t + t}"],
    "\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}": ["\\boxed{\\begin{pmatrix}1\\\\2.0\\end{pmatrix}}"],
}
WRONG = {
    "3": ["2^3", "2**3", "2³", "2^{3}", "1/3", "1e3", "x^3", "x + 3", "x3", "3x", "3 1/2", "1:3", "1.2.3", "Step 3"],
    "2": [
        *("sqrt(2)", "√2", "\\sqrt{2}", "the square root of 2", "log(2)", "2π", "2 pi", "\\boxed{2\\pi}", "2i"),
        *("2 squared", "2 and a half", "2 thirds", "5 cm^2", "H2O", "2 dozen", "The answer is 2 hours 30 minutes"),
    ],
    "5": [
        "5 million",
        "5 Million",
        "5k",
        "\\boxed{5\\text{ million}}",
        "\\boxed{5!}",
        "-5",
        "minus 5",
        "±5",
        "500%",
        "$5M",
        "5 millions",
        "5 thousandths",
        "\\boxed{n = 5!}",
        "\\boxed{5m}",
    ],
    "0.5": ["3 1/2", "3½", "\\boxed{3\\frac{1}{2}}", "5%"],
    "7": [
        *("3 + 4", "The answer is 3 + 4", "\\boxed{3 + 4}", "\\boxed{3 4}", "\\boxed{3(4)}", "\\boxed{(3+4)^1}"),
        *("What is 0 + 7?", "0 plus 7", "7 + ", "\\boxed{\\frac{3+4}{1}}", "\\boxed{14 \\div 2}", "7 apples + 7"),
    ],
    "18": [
        *("17 or 18", "18 or 19", "17, 18", "16 17 18", "17 and 18", "17 eggs or 18 eggs", "x = 17 or x = 18"),
        *("The answer is 18 or 19.", "The answer is 18, 19, 20", "The answer is 18 (or 19)", "17, maybe 18"),
        *("The answer is 18. Or maybe 19.", "The answer is 17. Or maybe 18.", "The answer is 17 or the answer is 18"),
        *("\\boxed{17} or \\boxed{18}", "$\\boxed{17}$, $\\boxed{18}$", "\\boxed{17, 18}", "#### 17 or 18"),
        *("<answer>17</answer><answer>18</answer>", "\\boxed{18 \\text{ or } 19}", "Answer: x = 17 or x = 18"),
        *("not 18", "The answer is not 18", "It isn't 18.", "It cannot be 18", "18 is wrong", "x ≠ 18", "Is it 18?"),
        *("I don't think the answer is 18.", "\\boxed{x \\neq 18}", "The answer is 18. Wait, it is 20."),
        *("10-18", "10\N{EN DASH}18", "10 to 18", "between 10 and 18", "more than 18", "x > 18", "18 or more", "18+"),
        *(
            "\\boxed{18",
            "\\boxed{18} or rather \\boxed{",
            "<think>The answer is 18",
            "1,018",
            "0.18",
            "\\boxed{(1, 18)}",
        ),
        *("The answer is 17. That took 18 steps.", "The answer is 18 dollars and 50 cents", "18<answer></answer>"),
        *("17 or \\boxed{18}", "#### 17\n#### 18", "<answer>18 apples 19 apples</answer>", "It is 17, not 18."),
    ],
    "3 million dollars": ["3"],
    "4": ["3 times 4", "The answer is 4 times 3"],
    "6": ["The answer is 6. Maybe 7.", '{"answer": [6, 7]}'],
    "9": ["<answer>She sells 9 eggs for 18 dollars</answer>"],
    "200": ["1,200", "1 200", "1,2,200"],
    "1": ["That is one way to see it"],
    "0.0000001": ["10^{-8}", "0"],
    "25%": ["0.25%", "2500"],
    "5 km": ["5 m", "5 miles"],
    "5 pm": ["5", "5 am"],
    "007": ["7", "7.0", "0007"],
    "Paris": [
        *("The answer is not Paris.", "Paris or Lyon", "Lyon or Paris", "Lyon, Paris", "Lyon\nParis", "Is it Paris?"),
        *(
            "It is Lyon or it is Paris",
            "The answer is Paris. Or Lyon.",
            "I don't think the answer is Paris",
            "Parisian",
        ),
    ],
    "A": ["A good question.", "The answer is a city.", "A or B", "A, B", "A) Lyon\nB) Paris", "(A) or (B)", "A. B. C."],
    "B": ["The answer is not B", "The answer is B or C", "A) Lyon\nB) Paris", "Berlin", "B/C", "\\boxed{A}\\boxed{B}"],
    "yes": ["Yes and no", "Yes. No.", "yes/no", "Not yes", "Yesterday", "No", "It is not true."],
    "no": ["No idea", "I do not know", "Yes or no", "Nobody"],
    "\\sqrt{2}": ["2", "It is not $\\sqrt{2}$", "$\\sqrt{3}$ or $\\sqrt{2}$", "\\boxed{\\sqrt{2}\\text{ million}}"],
    "2t": ["2", "\\boxed{2d}"],
}


HEDGES = [
    *("A or B", "either A or else B", "It is A, or it might just be B", "A\nB", "A, B", "#### A #### B"),
    *("The answer is A. It could also be B.", "The answer is A. Alternatively, B.", "The answer is A\nor B"),
    *("The answer is A but could be B", "The answer is A and also B", "The answer is A (B)", "Answer: A\nAnswer: B"),
    *("The answer is A. The answer is B.", "The answer is A or the answer is B", "<answer>A\nB</answer>"),
    *("\\boxed{A} or possibly \\boxed{B}", "\\boxed{A} or it could be \\boxed{B}", "\\boxed{A} or B"),
    *("\\boxed{A}\n\\boxed{B}", "\\boxed{A}\n#### B", "<answer>A</answer> or \\boxed{B}", "\\boxed{A; B}"),
    *("not \\boxed{A}", "$A$ or maybe $B$"),
]


def cases(table):
    return [(solution, text) for solution, texts in table.items() for text in texts]


@pytest.mark.parametrize(("solution", "text"), cases(RIGHT))
def test_a_right_answer_is_paid(solution, text):
    assert answer_reward([text], [solution]) == [1]


@pytest.mark.parametrize(("solution", "text"), cases(WRONG))
def test_anything_else_is_not(solution, text):
    assert answer_reward([text], [solution]) == [0]


@pytest.mark.parametrize("solution", RIGHT)
@pytest.mark.parametrize("frame", ["%s", "\\boxed{%s}", "The answer is %s."])
def test_a_solution_equals_itself(solution, frame):
    assert answer_reward([frame % solution, solution], [solution, frame % solution]) == [1, 1]


@pytest.mark.parametrize("guesses", [("17", "18"), ("Lyon", "Paris"), ("B", "C"), ("yes", "no"), ("x+1", "x+2")])
@pytest.mark.parametrize("hedge", HEDGES)
def test_a_hedge_is_paid_for_neither_guess(hedge, guesses):
    text = re.sub(r"\b[AB]\b", lambda slot: guesses["AB".index(slot[0])], hedge)
    assert answer_reward([text, text], guesses) == [0, 0]
