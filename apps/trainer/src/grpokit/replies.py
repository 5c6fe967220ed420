"""Turn sampled token ids into the text or the messages that rewards and tools read."""

from transformers import PreTrainedTokenizerBase

from grpokit.records import Member, Messages


def read_completion(tokenizer: PreTrainedTokenizerBase, member: Member) -> str | Messages:
    if member.messages is not None:
        return member.messages
    ids = list(member.completion.token_ids)
    text = str(tokenizer.decode(ids, skip_special_tokens=True))
    if isinstance(member.prompt, str):
        return text
    if getattr(tokenizer, "response_template", None) is not None:
        try:
            message = tokenizer.parse_response(ids, prefix=list(member.prompt_ids))
        except (ValueError, TypeError):  # A model in training may write what its template cannot parse.
            message = None
        if message:
            content = (message.get("content") or "").removesuffix(tokenizer.eos_token or "")
            return [{**message, "content": content}]
    return [{"role": "assistant", "content": text}]
