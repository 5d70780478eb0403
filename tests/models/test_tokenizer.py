"""The expected tokens are those of transformers 5. tests/peers/test_tokenizers.py checks them."""

import copy
import pickle

import pytest

import polytape as pt
import polytape_models as models
from tests.models.folders import write_tokenizer
from tests.models.vocabularies import TOKEN_CASES, WORD_PIECES, write_files

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]


@pytest.mark.parametrize("name", TOKEN_CASES)
def test_a_folder_gives_the_tokens_of_transformers(name, tmp_path):
    stored, files, text, tokens, decoded = TOKEN_CASES[name]
    tokenizer = models.Tokenizer(write_files(tmp_path, stored, **files))
    assert tokenizer.encode(text) == tokens
    assert tokenizer.decode(tokens) == decoded == "".join(tokenizer.stream(tokens))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tokenizer_class": "GemmaTokenizer"}, "'tokenizer_class' is 'GemmaTokenizer'"),
        ({"fix_mistral_regex": True}, "fix_mistral_regex"),
        ({"fast_tokenizer_files": ["tokenizer.4.0.json"]}, "fast_tokenizer_files"),
        ({"added_tokens_decoder": {"x": {"content": "<a>"}}}, "id must be a whole number"),
        ({"added_tokens_decoder": {"3": {"special": True}}}, "lacks 'content'"),
        ({"eos_token": 5}, "eos_token"),
    ],
)
def test_an_unsupported_setting_raises_and_can_be_overridden(settings, message, tmp_path):
    folder = write_tokenizer(tmp_path, **settings)
    with pytest.raises(models.ModelError, match=message):
        models.Tokenizer(folder)
    assert models.Tokenizer(folder, **dict.fromkeys(settings)).encode("hi") == [*b"hi"]


def test_a_tokenizer_can_be_pickled(tmp_path):
    settings = {"tokenizer_class": "BertTokenizer", "split_special_tokens": True}
    tokenizer = models.Tokenizer(write_files(tmp_path, WORD_PIECES, tokenizer_config=settings))
    assert pickle.loads(pickle.dumps(tokenizer)).encode("A[SEP]") == [1, 3, 0, 0, 0, 2]


def rendered(folder, messages=CHAT, **options):
    return bytes(models.Tokenizer(folder).chat(messages, **options)).decode()


def test_tools_select_their_own_template(tmp_path):
    named = [
        {"name": name, "template": f"{name}{{{{ tools }}}}"} for name in ("default", "tool_use")
    ]
    write_tokenizer(tmp_path, chat_template=named)
    assert [rendered(tmp_path), rendered(tmp_path, tools=[])] == ["defaultNone", "tool_use[]"]
    assert rendered(tmp_path, chat_template="tool_use") == "tool_useNone"
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("{{ tools | tojson }}")
    assert rendered(tmp_path, tools=[{"b": "<", "a": 1}]) == '[{"b": "<", "a": 1}]'
    with pytest.raises(models.ModelError, match="no default chat template"):
        rendered(tmp_path)
    with pytest.raises(models.ModelError, match="no chat template 'rag'"):
        rendered(tmp_path, chat_template="rag")
    with pytest.raises(pt.ArgumentError, match="JSON schema"):
        rendered(tmp_path, tools=[print])


@pytest.mark.parametrize(
    ("content", "text"), [("content", "Hi;Well, "), ("content|trim", "Hi;Well,")]
)
def test_the_final_message_can_be_continued(content, text, tmp_path):
    template = "{% for m in messages %}{{ m." + content + " }};{% endfor %}"
    assert (
        rendered(write_tokenizer(tmp_path, chat_template=template), continue_final_message=True)
        == text
    )


def test_a_template_gets_special_tokens_and_messages_without_nones(tmp_path):
    template = "{{ a_token }}{{ b_token }}{{ messages[0].content }}{{ messages[0].thinking }}"
    write_tokenizer(
        tmp_path, chat_template=template, a_token="A", extra_special_tokens={"b_token": "B"}
    )
    call = {"role": "assistant", "content": None, "tool_calls": [], "reasoning": "hm"}
    assert rendered(tmp_path, [call]) == "ABhm"


def test_sanitize_control_tokens_is_rejected_and_not_ignored(tmp_path):
    write_tokenizer(tmp_path, chat_template="{{ 1 }}", sanitize_control_tokens=True)
    with pytest.raises(models.ModelError, match="sanitize_control_tokens"):
        rendered(tmp_path)


def test_a_template_that_is_not_utf8_is_refused(tmp_path):
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_bytes("café".encode("latin-1"))
    with pytest.raises(models.ModelError, match=r"chat_template\.jinja is not UTF-8.* 0xe9"):
        rendered(tmp_path)


def test_copies_of_a_chat_prompt_keep_its_stop_tokens():
    prompt = models.ChatPrompt([1, 2], [7])
    copies = [prompt.copy(), copy.copy(prompt), copy.deepcopy(prompt), prompt * 1, 1 * prompt]
    for other in (*copies, prompt[:], pickle.loads(pickle.dumps(prompt))):
        assert other is not prompt and other == [1, 2] and other.stop_tokens == (7,)
