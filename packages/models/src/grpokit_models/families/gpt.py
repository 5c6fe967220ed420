"""GPT-2 and GPT-NeoX, in which every query head has a key head of its own."""

from grpokit_models.family import Family

_NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}

GPT2 = Family(
    "gpt2",
    "GPT-2",
    tiny={**_NO_DROPOUT, "num_key_value_heads": None, "scale_attn_by_inverse_layer_idx": True},
)
GPT_NEOX = Family("gpt_neox", "GPT-NeoX, Pythia", tiny={"num_key_value_heads": None})
