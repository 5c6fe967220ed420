"""Models with a vision tower, which are served on text if their language model is of a known family."""

from grpokit_models.family import Wrapper

GEMMA3 = Wrapper("gemma3", "Gemma 3 with vision", tiny_text="gemma3_text", tiny_vision="siglip_vision_model")
LLAVA = Wrapper("llava", "LLaVA", tiny_text="llama", tiny_vision="clip_vision_model")
MISTRAL3 = Wrapper("mistral3", "Mistral 3", tiny_text="mistral", tiny_vision="pixtral")
