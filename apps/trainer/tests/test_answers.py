import pytest

from grpokit.cli.answers import answer_reward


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
