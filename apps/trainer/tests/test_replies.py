import pytest
from tiny import make_tokenizer
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from grpokit.data.replies import read_completions
from grpokit.records import Member
from grpokit_generation import Completion


def member(ids, prompt="a", **others):
    return Member(prompt, (1,), Completion(tuple(ids), (0.0,) * len(ids), True), **others)


class Shouting(PreTrainedTokenizerFast):
    def _decode(self, *args, **kwargs):
        return super()._decode(*args, **kwargs).upper()


@pytest.mark.parametrize(
    ("kind", "cleans", "text"),
    [(PreTrainedTokenizerFast, False, "yes ."), (PreTrainedTokenizerFast, True, "yes."), (Shouting, False, "YES .")],
)
def test_texts_are_what_the_tokenizer_itself_decodes(kind, cleans, text):
    words = Tokenizer(models.WordLevel({"<end>": 0, "yes": 1, ".": 2}, unk_token="."))
    tokenizer = kind(tokenizer_object=words, eos_token="<end>", clean_up_tokenization_spaces=cleans)
    assert read_completions(tokenizer, [member([1, 2, 0]), member([0])]) == [text, ""]


def test_a_member_with_messages_of_its_own_does_not_shift_the_others():
    tokenizer, own = make_tokenizer(), [{"role": "assistant", "content": "own"}]
    members = [member([9], messages=own), member([10]), member([11], prompt=[{"role": "user", "content": "a"}])]
    reply = [{"role": "assistant", "content": tokenizer.decode([11])}]
    assert read_completions(tokenizer, members) == [own, tokenizer.decode([10]), reply]
