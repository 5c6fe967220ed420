import pytest

from grpokit_rewards import answer_reward


@pytest.mark.parametrize(
    ("completion", "solution", "score"),
    [
        ("12 + 7 = 19.", "19", 1),
        ("19 + 1 = 20", "19", 0),
        ("It is 119", 19, 0),
        ("She pays $1,200.00 in all", "2 * 600 = 1200\n#### 1,200", 1),
        ("\\boxed{72}, after 3 steps", "72", 1),
        ("<answer>\n-4\n</answer> or 5", "-4", 1),
        ("0.00001", 1e-5, 1),
        ("\\boxed{70{,}000}", "70\u00a0000", 1),
        ("#### Step 1\nso it is 42", "42", 1),
        ("It is 4", "-4", 0),
        ("9-4", "4", 1),
        ("\\boxed{\\frac{1}{2}}", "0.5", 1),
        ("<think>7</think> I cannot say", "7", 0),
        ("1/0", "0", 0),
        ("#### Paris", "paris.", 1),
        ("Lyon", "Paris", 0),
        ("pairs", "Paris", 0),
        ("#### 2020-05-01", "2020-01-05", 0),
        ("3 + 4 = 7\nA: 7", "So 2 + 5 = 7\nA: 7", 1),
        ("\\boxed{-\\frac{1}{2}}", "-0.5", 1),
        ("It is \\frac{3}{4} of them", "0.75", 1),
        ("\\boxed{\\$1,\\!200}", "1200", 1),
        ("\\boxed{25\\%}", "25", 1),
        ("\\boxed{18 \\text{ dollars}}", "18", 1),
        ("<answer>So \\boxed{8}, in 2 steps</answer>", "8", 1),
        ("<answer>It is \\(8\\).</answer>", "8", 1),
        ("\\boxed{2^3}", "8", 1),
        ("\\boxed{\\sqrt{4}}", "4", 0),
        ("<answer>2 + 3</answer>", "3", 0),
        ("\\boxed{\\frac{\\sqrt{2}}{2}}", "\\frac{1}{\\sqrt{2}}", 1),
        ("\\boxed{\\frac{\\sqrt{3}}{2}}", "\\frac{1}{\\sqrt{2}}", 0),
        ("#### 1 + 2x", "2x+1", 1),
        ("We expand, and get $x^2 + 2x + 1$.", "$(x+1)^2$", 1),
        ("1", float("nan"), None),
        ("9" * 100_000, "9", 0),
        ("\\boxed{" * 20_000, "1", 0),
        ("1", None, None),
        ("1", " ", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_text_and_chat_completions(completion, solution, score):
    chat = [{"role": "assistant", "content": completion}]
    assert answer_reward([completion, chat], [solution] * 2) == [score, score]


def test_answers_are_logged_in_one_spelling_for_a_vote():
    logged, texts = {}, ["It is 1,200.0", "\\boxed{1200}, step 3", "no idea", "Answer: New York.", "\\boxed{new york}"]
    answer_reward(texts, ["7"] * 3 + ["Paris"] * 2, log_extra=logged.__setitem__)
    assert logged == {"answer_parsed": ["1200", "1200", None, "newyork", "newyork"]}
