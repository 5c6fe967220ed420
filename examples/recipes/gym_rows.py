# /// script
# requires-python = ">=3.11"
# dependencies = ["reasoning-gym==0.1.25"]
# ///
"""Write reasoning-gym's chain_sum problems to chain_sum-train.jsonl and chain_sum-test.jsonl, in the working folder.

uv run examples/recipes/gym_rows.py

uv gives the script an environment of its own, so reasoning-gym and its pinned requirements stay out of grpokit's.
"""

import json
from pathlib import Path

import reasoning_gym

TASK, DRAWN, HELD_OUT = "chain_sum", 20_000, 500

# Short sums come up more than once, and none may be in both files.
answers = {item["question"]: item["answer"] for item in reasoning_gym.create_dataset(TASK, size=DRAWN, seed=0)}
lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in answers.items()]
for split, part in (("test", lines[:HELD_OUT]), ("train", lines[HELD_OUT:])):
    file = Path(f"{TASK}-{split}.jsonl")
    file.write_text("".join(part))
    print(f"{file} has {len(part):,} problems.")
