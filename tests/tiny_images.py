"""What the processors of tiny vision models would give, from random pixels."""

import torch

from grpokit_models import Images

PLACEHOLDER = 33


def picture(model, seed, wide):
    """The number of its tokens, and its tensors."""
    config, generator = model.config, torch.Generator().manual_seed(seed)
    vision, name = config.vision_config, config.model_type

    def pixels(*shape):
        return torch.rand(shape, generator=generator)

    if name.startswith("qwen"):
        height, width = 4, 6 if wide else 4
        patches = pixels(height * width, 3 * vision.temporal_patch_size * vision.patch_size**2)
        return height * width // 4, {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, height, width]])}
    if name.startswith("gemma4"):
        side = 2 if name == "gemma4_unified" else 2 * vision.pooling_kernel_size
        size = vision.model_patch_size if name == "gemma4_unified" else vision.patch_size
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))[None]
        return 4, {"pixel_values": pixels(1, side * side, 3 * size**2), "image_position_ids": places}
    if name in ("idefics3", "smolvlm"):
        return 4, {"pixel_values": pixels(1, 1, 3, 32, 32)}
    if name == "mistral3":
        side = 4 * vision.patch_size
        return 4, {"pixel_values": pixels(1, 3, side, side), "image_sizes": torch.tensor([[side, side]])}
    return 4 if name == "gemma3" else (32 // vision.patch_size) ** 2, {"pixel_values": pixels(1, 3, 32, 32)}


def text_with(model, *seeds):
    """Some text, then for each seed a picture and more text."""
    ids, parts = [5, 9], []
    for seed in seeds:
        count, tensors = picture(model, seed, wide=seed % 2)
        ids += [PLACEHOLDER] * count + [12, 7]
        parts.append(tensors)
    joined = {name: torch.cat([part[name] for part in parts], int(parts[0][name].ndim == 5)) for name in parts[0]}
    ids, name = torch.tensor([ids]), model.config.model_type
    if name.startswith(("qwen", "gemma")):
        joined["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == PLACEHOLDER).long()
    return Images.of({"input_ids": ids, **joined})
