"""Teach a vision-language model to count the red shapes in pictures that this script draws. It needs torchvision.

python examples/count_shapes.py [MODEL] [STEPS] [HELD_OUT]
"""

import random
import re
import sys

from peft import LoraConfig
from PIL import Image, ImageDraw
from transformers import AutoProcessor

from grpokit import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 40
held_out = int(sys.argv[3]) if len(sys.argv) > 3 else 100
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def problem(seed):
    """One to four red shapes among one to three blue ones, each in its own cell of a grid."""
    draws = random.Random(seed)
    colours = ["red"] * draws.randint(1, 4) + ["blue"] * draws.randint(1, 3)
    picture = Image.new("RGB", (192, 192), "white")
    pen = ImageDraw.Draw(picture)
    for colour, cell in zip(colours, draws.sample(range(9), len(colours)), strict=True):
        x, y = (64 * place + draws.randint(4, 20) for place in divmod(cell, 3))
        draws.choice([pen.ellipse, pen.rectangle])((x, y, x + 40, y + 40), fill=colour)
    prompt = [{"role": "user", "content": "How many red shapes are there? Answer with a number."}]
    return {"prompt": prompt, "image": picture, "count": colours.count("red")}


def counted(completions, count, **kwargs):
    """The first number counts, as a word too, so that nothing is gained by learning a format."""
    found = [re.search(rf"\d+|\b({'|'.join(NUMBERS)})\b", one[0]["content"].lower()) for one in completions]
    return [float(bool(said) and said[0] in (str(n), NUMBERS[n])) for said, n in zip(found, count, strict=True)]


processor = AutoProcessor.from_pretrained(model)
processor.image_processor.do_image_splitting = False  # SmolVLM would enlarge each picture into 17 tiles.
args = GRPOConfig(
    "grpokit-output/count-shapes",
    per_device_train_batch_size=32,
    max_completion_length=12,
    learning_rate=5e-4,
    max_steps=steps,
    num_generations_eval=1,
    eval_top_k=1,  # Greedy, so that nothing is gained by merely sharpening the model's guesses.
)
rows = [problem(seed) for seed in range(held_out + 4 * steps)]
trainer = GRPOTrainer(model, counted, args, rows[held_out:], rows[:held_out], processor, peft_config=LoraConfig(r=16))
before = trainer.evaluate()["eval_reward"]
trainer.train()
after = trainer.evaluate()["eval_reward"]
trainer.save_model()
print(f"Accuracy on {held_out} held-out pictures: {before:.0%} before, {after:.0%} after")
