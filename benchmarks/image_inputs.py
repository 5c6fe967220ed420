"""Prompts with one image each, and Qwen3-VL's processor around the benchmarks' tokenizer. It needs torchvision."""

import io
from typing import Any

import numpy as np
from datasets import Dataset
from datasets import Image as ImageFeature
from PIL import Image
from transformers import PreTrainedTokenizerFast

from benchmarks.workloads import StepWorkload, model_config, random_prompts

_MARKS = 2  # An image's opening and closing tokens count as text.


def with_images(workload: StepWorkload, count: int, tokenizer: PreTrainedTokenizerFast) -> tuple[Dataset, Any]:
    """The rows and their processor. Pictures are smooth noise, which takes as long to decode as a photo."""
    from transformers import Qwen2VLImageProcessor, Qwen3VLProcessor, Qwen3VLVideoProcessor

    assert workload.image_pixels is not None
    config = model_config(workload.model)
    names = ("vision_start", "image", "vision_end", "video")
    marks = {name: getattr(config, f"{name}_token_id") for name in names}
    tokenizer.add_tokens([f"t{token}" for token in marks.values()], special_tokens=True)
    for name, token in marks.items():
        setattr(tokenizer, f"{name}_token", f"t{token}")
    image = "".join(f"t{marks[name]}" for name in names[:3])
    template = "{% for block in messages[0].content %}{{ block.text or '" + image + "' }}{% endfor %}"
    sizes = {"shortest_edge": 1, "longest_edge": 2**24}
    images = Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size, size=sizes)
    processor = Qwen3VLProcessor(images, tokenizer, Qwen3VLVideoProcessor(), template)

    prompts = random_prompts(count, workload.prompt_tokens - _MARKS, min(marks.values()))
    coarse = np.random.default_rng(0).integers(256, size=(count, 96, 96, 3), dtype=np.uint8)
    rows = {
        "prompt": [[{"role": "user", "content": " ".join(f"t{token}" for token in ids)}] for ids in prompts],
        "image": [{"bytes": _jpeg(Image.fromarray(one).resize(workload.image_pixels)), "path": None} for one in coarse],
    }
    return Dataset.from_dict(rows).cast_column("image", ImageFeature()), processor


def _jpeg(picture: Image.Image) -> bytes:
    picture.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()
