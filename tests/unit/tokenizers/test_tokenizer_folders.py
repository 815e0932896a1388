"""A tokenizer's folder means what it means to transformers."""

import importlib.metadata
import json
import shutil

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import agnostic_data as ad
from agnostic_data.tokenizers.huggingface import without_batching
from agnostic_data.tokenizers.loading import load_tokenizer
from helpers import GPT2, ROBERTA, SMOL, T5, chat, documents, hub, hub_file, run_python, skip_before

TEXTS = ["ab Ab é", " ab", "a<new>b <new> ab", "<s>ab</s> ab<end><x> <y>ab", "<|endoftext|> [SEP] 猫12"]
NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "boi")
TEMPLATE = (
    "".join(f"{{{{ {name}_token }}}}." for name in NAMES)
    + "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>"
    + "{% endgeneration %}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TOOL_USE = "additional_chat_templates/tool_use.jinja"


def byte_level():
    vocab = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġab"]
    tokenizer = Tokenizer(models.BPE({text: at for at, text in enumerate(vocab)}, [("a", "b"), ("Ġ", "ab")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>", "<|endoftext|>"])  # Ids 258 to 261.
    return tokenizer


def adds_bos():
    tokenizer = byte_level()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 258)])
    return tokenizer


def word_piece():
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>"]
    vocab = [*special, "ab", "Ab", "e", "é", "猫", "."]
    tokenizer = Tokenizer(models.WordPiece({text: at for at, text in enumerate(vocab)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=True)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(special)
    return tokenizer


def metaspace():
    vocab = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab"]
    tokenizer = Tokenizer(models.BPE({text: at for at, text in enumerate(vocab)}, [("a", "b")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(vocab[:3])
    return tokenizer


def older_llama():
    tokenizer = metaspace()
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return tokenizer


def write(folder, files, make=byte_level):
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "chat_template": TEMPLATE}
    files = {**files, CONFIG: config | files.get(CONFIG, {})}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    if make:
        make().save(str(folder / "tokenizer.json"))
    return folder


def config(**settings):
    return {CONFIG: settings}


def decoder(entries, **settings):
    return config(added_tokens_decoder=entries, **settings)


def assert_read_as_transformers_does(folder, roles=("bos", "eos", "pad", "unk", "mask")):
    from transformers import AutoTokenizer

    theirs = AutoTokenizer.from_pretrained(folder)
    records, schema = [{"text": text} for text in TEXTS], ad.Text(allow_special=not theirs.split_special_tokens)
    corpus = ad.open_corpus(ad.tokenize(records, folder, schema=schema, max_unknown=1).path)
    assert documents(corpus) == theirs(TEXTS, add_special_tokens=False)["input_ids"]
    assert corpus.vocab_size == len(theirs)
    assert corpus.decode([len(theirs) - 1]) == theirs.backend_tokenizer.decode([len(theirs) - 1], False)
    for role in roles:
        if (token := getattr(theirs, f"{role}_token_id")) is not None:
            assert getattr(corpus.special, role) == token, role
    ours = load_tokenizer(folder)
    assert ours.vocabulary.adds_bos == (theirs("ab")["input_ids"][0] != documents(corpus)[0][0])
    assert ours.template_variables == {
        name: token for name, token in theirs.special_tokens_map.items() if isinstance(token, str)
    }
    if theirs.split_special_tokens:
        return
    for tools in (None, TOOLS):
        if tools is None or "tools" in theirs.get_chat_template(tools=tools):
            record = {**chat("ab", "ab ab"), "tools": tools}
            expected = theirs.apply_chat_template(record["messages"], tools=tools, return_dict=False)
            if ours.vocabulary.adds_bos and expected[0] != corpus.special.bos:  # As docs/fine-tuning.md says.
                expected.insert(0, corpus.special.bos)
            assert documents(ad.tokenize([record], folder, max_unknown=1)) == [expected]


NEW = {"content": "<new>", "special": True}
WITH_TOOLS = "{{ tools | tojson }}" + TEMPLATE
NAMED_TEMPLATES = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": WITH_TOOLS}]
EDITS = {
    "nothing": {},
    "only in the decoder": decoder({262: NEW}),
    "ordinary, in the decoder": decoder({262: {"content": "<new>", "lstrip": True, "rstrip": True}}),
    "out of order, with a gap": decoder({300: {"content": "<x>"}, 270: NEW}),
    "other flags in the decoder": decoder({259: {"content": "</s>", "special": True, "rstrip": True}}),
    "a word in the decoder": decoder({256: {"content": "ab"}}),
    "only in added_tokens.json": {ADDED: {"<x>": 263, "<new>": 262}},
    "named, in added_tokens.json": {ADDED: {"<x>": 263, "<new>": 262}, **config(pad_token="<x>")},
    "the decoder silences older files": {ADDED: {"<new>": 262}, MAP: {"eos_token": "<end>"}, **decoder({})},
    "named but absent": config(mask_token="<x>", pad_token="<y>", sep_token="<new>"),
    "a saved AddedToken": config(pad_token={"__type": "AddedToken", "content": "<new>", "lstrip": True}),
    "an absent EOS": config(eos_token="<new>"),
    "additional": config(additional_special_tokens=["<y>", "<new>"], pad_token="<x>"),
    "extra": config(extra_special_tokens=["<y>"], additional_special_tokens=["<new>"]),
    "extra by name": config(extra_special_tokens={"image_token": "<y>"}, additional_special_tokens=["<new>"]),
    "any name": config(boi_token="<new>", image_token="<x>", cls_token="<end>", bos_token="<s>"),
    "the map outranks the config": {MAP: {"eos_token": "<end>", "pad_token": {"content": "<new>", "rstrip": True}}},
    "the map takes a token away": {MAP: {"pad_token": None}, **config(pad_token="<new>")},
    "lists in the map": {MAP: {"additional_special_tokens": ["<new>"], "image_token": "<x>"}},
    "lists in both": {MAP: {"additional_special_tokens": ["<new>"]}, **config(additional_special_tokens=["<x>"])},
    "merged lists": {MAP: {"extra_special_tokens": ["<new>"]}, **config(extra_special_tokens=["<x>"])},
    "a template file": {"chat_template.jinja": "file" + TEMPLATE},
    "a processor's template": {"chat_template.json": {"chat_template": "json" + TEMPLATE}},
    "named templates": config(chat_template=NAMED_TEMPLATES),
    "template files": {"chat_template.jinja": TEMPLATE, TOOL_USE: "file" + WITH_TOOLS},
    "add_bos_token": config(bos_token="<s>", add_bos_token=True, add_eos_token=True),
    "settings that only some classes read": config(add_prefix_space=True, do_lower_case=True),
    "split_special_tokens": config(split_special_tokens=True),
}
NEW_IN_TRANSFORMERS_5 = {
    "extra",
    "extra by name",
    "any name",
    "lists in the map",
    "lists in both",
    "merged lists",
    "settings that only some classes read",
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_folder_is_read_as_transformers_reads_it(tmp_path, edit):
    if edit in NEW_IN_TRANSFORMERS_5:
        skip_before("transformers", "5", "reads these settings by other rules")
    assert_read_as_transformers_does(write(tmp_path, EDITS[edit]))


@pytest.mark.parametrize(
    ("make", "name", "settings"),
    [
        (adds_bos, "PreTrainedTokenizerFast", {"bos_token": "<s>", "add_bos_token": False}),
        (byte_level, "GPT2Tokenizer", {}),
        (byte_level, "GPT2TokenizerFast", {"add_prefix_space": True, "bos_token": None}),
        (word_piece, "BertTokenizer", {}),
        (word_piece, "BertTokenizer", {"do_lower_case": False}),
        (word_piece, "BertTokenizer", {"strip_accents": False, "tokenize_chinese_chars": False}),
        (metaspace, "LlamaTokenizer", {}),
        (metaspace, "LlamaTokenizer", {"legacy": True}),
        (metaspace, "LlamaTokenizer", {"add_prefix_space": False}),
        (older_llama, "LlamaTokenizer", {"legacy": False}),
    ],
)
def test_a_class_brings_its_defaults_and_reads_its_settings(tmp_path, make, name, settings):
    if name == "LlamaTokenizer":
        skip_before("transformers", "5", "reads Llama's settings by other rules")
    assert_read_as_transformers_does(write(tmp_path, config(tokenizer_class=name, **settings), make), roles=["eos"])


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
def test_the_models_type_can_overrule_the_class(tmp_path, model_type):
    skip_before("transformers", "5", "reads Llama's settings by other rules")
    files = config(tokenizer_class="LlamaTokenizer", bos_token="<s>", unk_token="<unk>", legacy=False)
    assert_read_as_transformers_does(write(tmp_path, {**files, "config.json": {"model_type": model_type}}, older_llama))


def test_a_folder_with_only_a_vocabulary_and_merges(tmp_path):
    byte_level().model.save(str(tmp_path))
    assert_read_as_transformers_does(write(tmp_path, config(tokenizer_class="GPT2Tokenizer", sep_token="<x>"), None))


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    shutil.copy(hub_file(T5, "spiece.model"), tmp_path)
    assert_read_as_transformers_does(write(tmp_path, config(tokenizer_class="T5Tokenizer", sep_token="<x>"), None))


def test_a_folder_with_only_mistrals_sentencepiece_model(tmp_path):
    model = importlib.metadata.distribution("mistral-common").locate_file("mistral_common/data/tokenizer.model.v1")
    shutil.copy(model, tmp_path / "tokenizer.model")
    files = decoder({32000: NEW}, tokenizer_class="LlamaTokenizer", add_bos_token=True, sep_token="<x>")
    assert_read_as_transformers_does(write(tmp_path, files, None))


def test_a_template_keeps_its_special_tokens_where_texts_are_split(tmp_path):
    plain, split = (write(tmp_path / str(flag), config(split_special_tokens=flag)) for flag in (False, True))
    assert documents(ad.tokenize([chat("a", "b")], split)) == documents(ad.tokenize([chat("a", "b")], plain))


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    write(tmp_path, {"chat_template.json": {"chat_template": TEMPLATE}, **config(chat_template=None)})
    assert load_tokenizer(tmp_path).chat_template() == TEMPLATE


def test_another_token_under_a_name_is_not_served_from_the_cache(tmp_path):
    for text, token in (("<s>", 258), ("<end>", 260)):
        assert token in documents(ad.tokenize([chat("a", "b")], write(tmp_path, config(sep_token=text))))[0]


@pytest.mark.parametrize("files", [decoder({1: "<x>"}), {ADDED: {"<x>": "one"}}, config(extra_special_tokens=[1])])
def test_a_malformed_token_is_refused(tmp_path, files):
    with pytest.raises(ad.DataError, match="malformed"):
        load_tokenizer(write(tmp_path, files))


def test_files_that_repeat_what_is_known_leave_the_fingerprint(tmp_path):
    plain = load_tokenizer(write(tmp_path / "plain", {})).fingerprint
    for at, files in enumerate([{MAP: {"bos_token": "<s>"}}, decoder({259: {"content": "</s>", "special": True}})]):
        assert load_tokenizer(write(tmp_path / str(at), files)).fingerprint == plain


@pytest.mark.parametrize("model", [GPT2, T5, ROBERTA, SMOL, "google-bert/bert-base-uncased"])
def test_published_tokenizers_keep_their_file_byte_for_byte(model):
    with open(hub_file(model), "rb") as file:
        assert load_tokenizer(hub(model)).definition.data == without_batching(file.read())


def test_a_folder_is_read_without_importing_transformers(tmp_path):
    code = """
        corpus = ad.tokenize([{"text": "<new>"}], sys.argv[1], schema=ad.Text(allow_special=True))
        print(corpus[0].tolist(), "transformers" in sys.modules)
    """
    assert run_python(code, write(tmp_path, decoder({262: NEW}))).stdout.strip() == "[262] False"
