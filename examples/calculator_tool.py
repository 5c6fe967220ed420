"""Teach a chat model to multiply with a calculator, with LoRA.

python examples/calculator_tool.py [MODEL] [STEPS]
"""

import ast
import operator
import random
import re
import sys

from datasets import Dataset
from peft import LoraConfig

from grpokit import GRPOConfig, GRPOTrainer

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def value_of(node):
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError("Use only numbers, brackets and + - * /.")


def calculate(expression: str) -> float:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * /, such as "12 * (3 + 4)".
    """
    return value_of(ast.parse(expression.strip(), mode="eval").body)


def correct(completions, answer, **kwargs):
    replies = [messages[-1]["content"] if messages[-1]["role"] == "assistant" else "" for messages in completions]
    numbers = [re.findall(r"\d+", reply.replace(",", "")) for reply in replies]
    return [float(found[-1:] == [str(product)]) for found, product in zip(numbers, answer, strict=True)]


model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen2.5-0.5B-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 50
factors = random.Random(0).sample(range(1000, 10000), 1000)
dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "answer": a * b}
        for a, b in zip(factors[::2], factors[1::2], strict=True)
    ]
)

args = GRPOConfig("grpokit-output/calculator", max_completion_length=160, learning_rate=1e-4, max_steps=steps)
trainer = GRPOTrainer(model, correct, args, dataset, tools=[calculate], peft_config=LoraConfig(task_type="CAUSAL_LM"))
trainer.train()
trainer.save_model()
