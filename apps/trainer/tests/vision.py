"""Tiny vision-language models with their real processors, and an independent statement of their GRPO step."""

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from grpokit_models import tiny_config, tower_modules

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for b in m.content %}{% if b.type == 'image' %}IMAGE{% else %}{{ b.text }}{% endif %}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_TOKENS = {
    "image_token": "<image>",
    "video_token": "<video>",
    "audio_token": "<audio>",
    "boi_token": "<|vision_start|>",
    "eoi_token": "<|vision_end|>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
}
_MORE = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>", "<|video|>"]
_SQUARE = {"size": {"height": 32, "width": 32}}
_CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}


def picture(seed, size=None):
    """Noise, of a size that depends on the seed."""
    width, height = size or (64 + 32 * (seed % 2), 64)
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def chat(text="go"):
    return [{"role": "user", "content": text}]


def _tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = decoders.ByteLevel()
    special = {"eos_token": "<end>", "pad_token": "<pad>", "bos_token": "<s>", "extra_special_tokens": _TOKENS}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=pieces, **special)
    tokenizer.add_tokens(_MORE, special_tokens=True)
    return tokenizer


def _processor(name, vision, tokenizer):
    if name.startswith("qwen"):
        grid = {"patch_size": vision.patch_size, "size": {"shortest_edge": 32 * 32, "longest_edge": 96 * 96}}
        kind, videos = hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor()
        if name == "qwen2_5_vl":
            kind, videos = hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor()
        return kind(hf.Qwen2VLImageProcessor(**grid), tokenizer, videos), "<|vision_start|><image><|vision_end|>"
    if name == "gemma3":
        return hf.Gemma3Processor(hf.Gemma3ImageProcessor(**_SQUARE), tokenizer, image_seq_length=4), "<|vision_start|>"
    if name == "gemma4":
        sizes = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}
        images = hf.Gemma4ImageProcessor(max_soft_tokens=70, **sizes)
        parts = hf.Gemma4AudioFeatureExtractor(), images, tokenizer, hf.Gemma4VideoProcessor()
        return hf.Gemma4Processor(*parts), "<image>"
    if name == "idefics3":
        images = hf.Idefics3ImageProcessor(do_image_splitting=False, max_image_size={"longest_edge": 32})
        return hf.Idefics3Processor(images, tokenizer, image_seq_len=4), "<image>"
    if name == "idefics2":
        tokenizer.image_boundary_token = _MORE[0]
        images = hf.Idefics2ImageProcessor(size={"shortest_edge": 16, "longest_edge": 32})
        return hf.Idefics2Processor(images, tokenizer, image_seq_len=4), "<image>"
    if name == "paligemma":
        return hf.PaliGemmaProcessor(hf.SiglipImageProcessor(**_SQUARE, image_seq_length=16), tokenizer), "<image>"
    if name == "mllama":
        return hf.MllamaProcessor(hf.MllamaImageProcessor(**_SQUARE, max_image_tiles=1), tokenizer), "<image>"
    options = {"patch_size": vision.patch_size, "vision_feature_select_strategy": "default"}
    images = hf.LlavaNextImageProcessor(**_CROP, image_grid_pinpoints=[[32, 64], [64, 32]])
    return hf.LlavaNextProcessor(images, tokenizer, num_additional_image_tokens=1, **options), "<image>"


def _config(name, settings):
    """Those that are built here are in no registry, and take the plain paths."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32, "patch_size": 8}
    if name == "llava_next":
        llava = tiny_config("llava", **settings)
        parts = {"text_config": llava.text_config, "vision_config": llava.vision_config}
        return hf.LlavaNextConfig(**parts, image_grid_pinpoints=[[32, 64], [64, 32]], vision_feature_layer=-1)
    if name == "idefics2":
        resampler = {"hidden_size": 32, "resampler_n_latents": 4, "resampler_depth": 1, "resampler_head_dim": 2}
        parts = {"text_config": tiny_config("mistral", **settings), "perceiver_config": resampler}
        return hf.Idefics2Config(**parts, vision_config=vision | {"num_attention_heads": 1})
    if name == "paligemma":
        parts = {"text_config": tiny_config("gemma", **settings).to_dict(), "projection_dim": 32}
        return hf.PaliGemmaConfig(**parts, vision_config=vision | {"num_attention_heads": 1})
    if name == "mllama":
        vision |= {"attention_heads": 1, "num_global_layers": 1, "intermediate_layers_indices": [0]}
        vision |= {"max_num_tiles": 1, "supported_aspect_ratios": [[1, 1]], "vision_output_dim": 16}
        text = tiny_config("mllama_text_model", **settings, cross_attention_layers=[1])
        return hf.MllamaConfig(text_config=text, vision_config=vision)
    return tiny_config(name, **settings)


def make_vlm(name, **changes):
    """A model and its processor."""
    tokenizer = _tokenizer()
    settings = {"vocab_size": len(tokenizer) + 64, "max_position_embeddings": 2048, "initializer_range": 0.1}
    settings |= {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    settings |= {"bos_token_id": tokenizer.bos_token_id}
    settings |= {"final_logit_softcapping": None} if name == "gemma3" else {}
    settings |= {"vocab_size_per_layer_input": settings["vocab_size"]} if name == "gemma4" else {}
    config = _config(name, settings | changes)
    if name == "gemma4":
        config.vision_config.position_embedding_size = 64
    processor, marker = _processor(name, config.vision_config, tokenizer)
    processor.chat_template = TEMPLATE.replace("IMAGE", marker)
    ids = {f"{key}_id": tokenizer.convert_tokens_to_ids(token) for key, token in _TOKENS.items()}
    ids |= {"vision_start_token_id": ids["boi_token_id"], "vision_end_token_id": ids["eoi_token_id"]}
    for key, token_id in ids.items():
        if hasattr(config, key):
            setattr(config, key, token_id)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for module in tower_modules(model):  # Some start at zero, and would hide the picture.
        for weight in module.parameters(recurse=False):
            weight.data += 0.1 * torch.randn_like(weight)
    # With many stop tokens lengths vary, and with these among them no placeholder is fed without its image.
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *ids.values(), *range(len(tokenizer), 320)]
    return model, processor


def reference_step(model, processor, call, rewards, learning_rate, size=4):
    """One SGD step, a row at a time through the processor and the model's own forward pass."""
    scores = torch.tensor(rewards, dtype=torch.float64).view(-1, size)
    advantages = ((scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)).flatten()
    total = sum(map(len, call["completion_ids"]))
    model.eval().zero_grad()
    for prompt, completion, advantage in zip(call["prompts"], call["completion_ids"], advantages, strict=True):
        as_tensors = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(prompt, add_generation_prompt=True, **as_tensors)
        fed = torch.tensor([completion[:-1]], dtype=torch.long)
        (-advantage * logprobs(model, inputs, fed, completion).sum() / total).backward()
    for weight in model.parameters():
        if weight.grad is not None:
            weight.data -= learning_rate * weight.grad


def logprobs(model, inputs, fed, targets):
    """Of the last targets, after a processor's result and further tokens of text."""
    inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], fed if name == "input_ids" else 0 * fed], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, -len(targets) :]
    return logits.double().log_softmax(-1)[range(len(targets)), targets]
