import time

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
        ("<answer>\n-4\n</answer> in 5 steps", "-4", 1),
        ("0.00001", 1e-5, 1),
        ("\\boxed{70{,}000}", "70\u00a0000", 1),
        ("#### Step 1\nso it is 42", "42", 1),
        ("It is 4", "-4", 0),
        ("9-4", "4", 0),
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
        ("5", "It is $\\boxed{5}$.\n\nAlternatively, count the 10 halves.", 1),
        ("The answer is:\n\\[\nx + 1\n\\]\nHere $x$ is real.", "1+x", 1),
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


def score(completion, solution, **arguments):
    return answer_reward([completion], [solution], **{name: [value] for name, value in arguments.items()})[0]


@pytest.mark.parametrize(
    ("solution", "texts", "spelling"),
    [
        ("8", ["8", "2^3", "It is 8.0", "\\boxed{\\sqrt{64}}", "16/2"], "8"),
        ("7", ["8", "2^3", "It is 8.0", "\\boxed{\\sqrt{64}}", "16/2"], "8"),
        ("0.25", ["50%", "0.5", "1/2", "5e-1", "2^-1"], "1/2"),
        ("25%", ["50%", "0.5", "50"], "50"),
        ("A", ["B", "(b)", "The answer is **B**.", "B) Paris"], "b"),
        ("no", ["Yes.", "yes, it is", "True"], "yes"),
        ("Paris", ["Lyon", "It is Lyon.", "The answer is **lyon**. I am sure."], "lyon"),
        ("x+2", ["(x+1)^2", "\\boxed{1+2x+x^2}", "So $x^2 + 2x + 1$."], "x**2 + 2*x + 1"),
        ("7", ["7 or 8", "not 7", "3 + 4", "<think>7", "\\boxed{7"], None),
    ],
)
def test_equal_answers_vote_together_whether_right_or_wrong(solution, texts, spelling):
    logged = {}
    answer_reward(texts, [solution] * len(texts), log_extra=logged.__setitem__)
    assert logged["answer_parsed"] == [spelling] * len(texts)


@pytest.mark.parametrize(
    ("question", "copy", "solution"),
    [("What is 12 / 4?", "\\frac{12}{4}", "3"), ("What is 2^3?", "2**3", "8"), ("Find sqrt(49).", "√49", "7")],
)
def test_a_copy_of_the_question_is_no_answer(question, copy, solution):
    assert score(copy, solution, prompts="How many?") == 1
    assert score(copy, solution, prompts=question) == 0
    assert score(copy, solution, prompts=[{"role": "user", "content": question}]) == 0
    assert score(f"{copy} = {solution}", solution, prompts=question) == 1


def test_a_fraction_may_be_chosen_from_the_question():
    assert score("1/2", "0.5", prompts="Which is larger, 1/2 or 1/3?") == 1


@pytest.mark.parametrize(
    ("raw_prompt", "raw", "completion", "expected"),
    [
        ("A:", "It is 7<eos>", "It is 7", 1),
        ("A:", "<think>It is 7", "<think>It is 7", 0),
        ("A:", "<think>It is 7", "It is 7", 0),
        ("A:<think>\n", "It is 7", "It is 7", 0),
        ("A:<think>\n", "8?</think>7<eos>", "8?</think>7", 1),
        ("A:", "<think>8</think>7<|end_2|>\n", "87\n", 1),
        ("A:", "<think>7</think><eos>", "7", 0),
        ("A:", "<think>\\boxed{7}</think> 8<eos>", "\\boxed{7} 8", 0),
        ("A:<think>", "hm</think>7<eos>", [{"role": "assistant", "content": "7", "reasoning_content": "hm"}], 1),
        ("A:", "", "<think>a</think><think>It is 7", 0),
    ],
)
def test_reasoning_is_never_the_answer(raw_prompt, raw, completion, expected):
    assert score(completion, "7", raw_prompts=raw_prompt, raw_completions=raw) == expected


@pytest.mark.parametrize("solution", ["7", "Paris", "B", "yes"])
@pytest.mark.parametrize(
    "piece", ["1 ", "1,", "(", "$", "\\(", "**1", " ", "\n", "answer is ", "answer to ", "not ", "\\boxed{1} ", "x "]
)
def test_a_model_stuck_in_a_loop_is_judged_quickly(piece, solution):
    start = time.process_time()
    assert score(piece * 20_000, solution) == score(f"The answer is 1{piece * 20_000}", solution) == 0
    assert time.process_time() - start < 1
