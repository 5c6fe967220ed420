import pytest
from tiny import make_tokenizer

from grpokit.data.prompts import PromptReader

PICKY = "{% for m in messages if m.role in ['user', 'critic'] %}{{ m.content }}{% endfor %}a:"


def encode(role):
    tokenizer = make_tokenizer()
    reader = PromptReader(
        tokenizer=tokenizer, template_kwargs={"chat_template": PICKY}, keep_columns=True, max_tokens=9
    )
    return reader.encode([{"role": role, "content": "1?"}], 3)


@pytest.mark.parametrize("role", ["User", " user", "human"])
def test_a_message_that_the_template_would_skip_is_refused(role):
    with pytest.raises(ValueError, match=f"leaves out the message with the role '{role}' in row 3"):
        encode(role)


def test_a_role_of_the_templates_own_is_accepted():
    assert encode("critic") == encode("user") == tuple(make_tokenizer().encode("1?a:"))
