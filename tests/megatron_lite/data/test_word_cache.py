import io

import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers, processors

from megatron_lite.data import word_cache
from tests.support.tokens import RECORDED, byte_level_tokenizer, texts_in

LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
AWKWARD = [
    " ",
    " ",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\t",
    "\xa0",
    "\x1c",
    "\u3000",
    "▁",
    "\u0301",
    "'s",
    "12",
    ".",
    "<|end|>",
    "中",
]
TEXTS = st.lists(st.lists(st.sampled_from([*AWKWARD, "river", "a", "e"]) | st.characters(codec="utf-8")).map("".join))


def train_sentencepiece(**settings):
    model = io.BytesIO()
    like_llama = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts_in(RECORDED / "corpus_a.jsonl") + ["a  b    c ▁ d"] * 30),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
        **like_llama | settings,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def hugging_face(folder, **parts):
    backend = tokenizers.Tokenizer.from_file(str(byte_level_tokenizer(folder, bos=True) / "tokenizer.json"))
    for name, part in parts.items():
        setattr(backend, name, part)
    return backend


def check_same_ids(cache, encode):
    @settings(max_examples=150)
    @given(TEXTS)
    def check(texts):
        assert cache.encode(texts) == [word_cache.pack(encode(text)) for text in texts]

    check()


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_sentencepiece_ids_are_the_librarys(byte_fallback, monkeypatch):
    monkeypatch.setattr(word_cache, "_WORDS_TO_KEEP", 20)
    model = train_sentencepiece(byte_fallback=byte_fallback)
    check_same_ids(word_cache.for_sentencepiece(model), model.encode)


@pytest.mark.parametrize(
    "splitters",
    [
        [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        [
            pre_tokenizers.Split(tokenizers.Regex(LLAMA_3), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ],
    ],
)
def test_hugging_face_ids_are_the_librarys(tmp_path, splitters):
    backend = hugging_face(tmp_path, pre_tokenizer=pre_tokenizers.Sequence(splitters), normalizer=normalizers.NFC())
    backend.add_tokens(["   ", tokenizers.AddedToken("river", lstrip=True)])
    check_same_ids(word_cache.for_hugging_face(backend), lambda text: backend.encode(text).ids)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_published_tokenizers_ids_are_the_librarys(name):
    backend = tokenizers.Tokenizer.from_pretrained(name)
    check_same_ids(word_cache.for_hugging_face(backend), lambda text: backend.encode(text).ids)


@pytest.mark.parametrize(
    "setting",
    [
        {"model_type": "unigram"},
        {"split_by_whitespace": False},
        {"add_dummy_prefix": False},
        {"remove_extra_whitespaces": True},
        {"normalization_rule_name": "nmt_nfkc"},
    ],
)
def test_other_sentencepiece_models_get_no_cache(setting):
    assert word_cache.for_sentencepiece(train_sentencepiece(**setting)) is None


@pytest.mark.parametrize(
    "part",
    [
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
        {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)},
        {"pre_tokenizer": pre_tokenizers.Metaspace()},
        {
            "pre_tokenizer": pre_tokenizers.Sequence(
                [
                    pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
                    pre_tokenizers.Split(tokenizers.Regex(LLAMA_3), "isolated"),
                ]
            )
        },
        {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])},  # Llama 2.
        {"pre_tokenizer": pre_tokenizers.Split(" ", "merged_with_previous")},  # Gemma.
        {"normalizer": normalizers.Strip()},
        {"post_processor": processors.TemplateProcessing("$A <|end|>", None, [("<|end|>", 1)])},
    ],
)
def test_other_hugging_face_tokenizers_get_no_cache(tmp_path, part):
    assert word_cache.for_hugging_face(hugging_face(tmp_path, **part)) is None


def test_an_added_token_of_two_words_rules_out_the_cache(tmp_path):
    backend = hugging_face(tmp_path)
    backend.add_tokens(["New York"])
    assert word_cache.for_hugging_face(backend) is None
