"""A chat template gets each text in a form that it reads."""

import pytest
import scripted
from tiny import TEMPLATE, Recorder, make_model, make_tokenizer

from grpokit.data.prompts import PromptReader
from grpokit.model.tokenizer import stop_token_ids
from grpokit.rollout.agents.chat import ToolChat
from grpokit.rollout.agents.reader import AgentReader
from grpokit.rollout.agents.template import ToolTemplate

LOOP = "{% for part in m.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
TEXT_OF_PARTS = {
    "dropped": LOOP,
    "rejected": "{% if m.content is string %}{{ raise_exception('Parts only') }}{% endif %}" + LOOP,
    "system as a string": "{% if m.role == 'system' %}{{ m.content }}{% else %}" + LOOP + "{% endif %}",
    "assistant as parts": "{% if m.role != 'assistant' %}{{ m.content }}{% else %}" + LOOP + "{% endif %}",
}
CHAT = [
    {"role": "system", "content": "b"},
    {"role": "user", "content": "1?"},
    {"role": "assistant", "content": "2"},
    {"role": "user", "content": "3?"},
]


def template(kind):
    return TEMPLATE.replace("{{ m.content }}", TEXT_OF_PARTS[kind])


@pytest.mark.parametrize("kind", TEXT_OF_PARTS)
@pytest.mark.parametrize(
    ("reader", "more"),
    [(PromptReader, {}), (AgentReader, {"schemas": {None: []}, "environments": None, "template": None})],
)
def test_a_template_of_parts_gives_the_tokens_of_one_of_strings(kind, reader, more):
    tokenizer = make_tokenizer()
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    tokenizer.chat_template = template(kind)
    made = reader(tokenizer=tokenizer, template_kwargs={}, keep_columns=True, max_tokens=None, **more)
    [prompt] = made.read([{"prompt": CHAT}], [(0, 0)])
    assert list(prompt.token_ids) == expected
    assert [message["content"] for message in prompt.content] == ["b", "1?", "2", "3?"]


def test_a_template_that_reads_both_forms_gets_each_as_written():
    both = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}+" + LOOP
    options = {"chat_template": both + "{% endif %}{% endfor %}"}
    tokenizer = make_tokenizer()
    reader = PromptReader(tokenizer=tokenizer, template_kwargs=options, keep_columns=True, max_tokens=None)
    chat = [{"role": "user", "content": "1"}, {"role": "user", "content": [{"type": "text", "text": "2"}]}]
    assert list(reader.encode(chat, 0)) == tokenizer.encode("1+2")


def test_a_template_of_parts_trains_like_one_of_strings(make_trainer):
    weights = []
    for text in (TEMPLATE, template("dropped")):
        model, reward = make_model(), Recorder()
        options = {"chat_template": text}
        make_trainer(model, reward, [{"prompt": CHAT}] * 2, chat_template_kwargs=options).train()
        assert reward.calls[0]["prompts"][0] == CHAT
        weights.append(model.lm_head.weight)
    assert weights[0].equal(weights[1])
    assert not weights[0].cpu().equal(make_model().lm_head.weight)


@pytest.mark.parametrize("kind", TEXT_OF_PARTS)
def test_a_tools_result_reaches_a_template_of_parts(kind):
    tokenizer = scripted.byte_tokenizer(scripted.TEMPLATE.replace("{{ m.content }}", TEXT_OF_PARTS[kind]))
    chat = ToolChat(ToolTemplate(tokenizer, {}), [tokenizer.convert_tokens_to_ids(scripted.END)])
    ids = chat.result_tokens([{"role": "tool", "name": "add", "content": "3"}])
    assert tokenizer.decode(ids) == f"\nt:3{scripted.END}\na:"


def test_the_end_of_a_turn_is_found_in_a_template_of_parts():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template("dropped")
    assert tokenizer.convert_tokens_to_ids("<turn>") in stop_token_ids(make_model(), tokenizer)
