"""Models with a vision tower, which are served if their language model is of a known family."""

from grpokit_models.family import Wrapper
from grpokit_models.spec import ImageParts

GEMMA3 = Wrapper(
    "gemma3",
    "Gemma 3 with vision",
    tiny_text="gemma3_text",
    tiny_vision="siglip_vision_model",
    images=ImageParts(blocks_in_windows=True, blocks_everywhere=True),
    tiny={"mm_tokens_per_image": 4, "vision_config": {"patch_size": 8}},
)
LLAVA = Wrapper("llava", "LLaVA", tiny_text="llama", tiny_vision="clip_vision_model")
MISTRAL3 = Wrapper("mistral3", "Mistral 3", tiny_text="mistral", tiny_vision="pixtral")

_TILES = {"pad_token_id": 0, "vision_config": {"patch_size": 8}}
IDEFICS3 = Wrapper("idefics3", "SmolVLM, Idefics3", tiny_text="llama", tiny_vision="idefics3_vision", tiny=_TILES)
SMOLVLM = Wrapper("smolvlm", "SmolVLM2", tiny_text="llama", tiny_vision="smolvlm_vision", tiny=_TILES)
