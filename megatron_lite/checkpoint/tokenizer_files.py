"""Keep the tokenizer files that travel with a model complete, so that transformers gives the ids used in training."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_lite.data.tokenizer import TOKENIZER_FILES, Tokenizer, has_tokenizer, load_tokenizer
from megatron_lite.errors import UserError, suggest

SETTINGS = "tokenizer_config.json"
OLD_SETTINGS = "special_tokens_map.json"
ROLES = ("bos", "eos", "unk", "pad", "cls", "sep", "mask")

Files = Mapping[str, bytes]


def files_with_tokenizer(files: Files, tokenizer: Tokenizer) -> dict[str, bytes]:
    """A model's files, with this tokenizer's among them. Tokens that were added by flags are written into them."""
    given = {name: path.read_bytes() for name, path in tokenizer.files.items()}
    # A bare tokenizer.model must not displace the model's own files, which also know its special tokens.
    if not all(files.get(name) == content for name, content in given.items()):
        files = {name: content for name, content in files.items() if name not in TOKENIZER_FILES} | given
    stored = _load(files)
    assert stored is not None
    settings = _read(files, SETTINGS) or _plain_settings(files, tokenizer)
    added = {
        str(number): {"content": tokenizer.pieces[number], "special": True, "normalized": False}
        for number in range(stored.vocab_size, tokenizer.vocab_size)
    }
    if added:
        settings["added_tokens_decoder"] = settings.get("added_tokens_decoder", {}) | added
    return _written(files, SETTINGS, settings)


def _plain_settings(files: Files, tokenizer: Tokenizer) -> dict[str, Any]:
    end = {"eos_token": tokenizer.pieces[tokenizer.eod]}
    if "tokenizer.json" in files:
        return {"tokenizer_class": "PreTrainedTokenizerFast"} | end
    if "tokenizer.model" in files:
        return {"tokenizer_class": "LlamaTokenizer", "legacy": False} | end
    return {"tokenizer_class": "GPT2Tokenizer"} | end


def files_with_roles(files: Files, roles: Mapping[str, str]) -> dict[str, bytes]:
    """Make existing tokens the tokenizer's `eos`, `pad` and so on, in the model's configs too."""
    ids = _ids(files)
    for role, token in roles.items():
        if role not in ROLES:
            raise UserError(f"there is no special token {role!r}. {suggest(role, ROLES)}")
        if token not in ids:
            raise UserError(f"{token!r} is not a token of the model's tokenizer, so it cannot be its {role} token.")
    by_name = {f"{role}_token": token for role, token in roles.items()}
    by_id = {f"{role}_token_id": ids[token] for role, token in roles.items() if role in ("bos", "eos", "pad")}
    files = _written(files, SETTINGS, _read(files, SETTINGS) | by_name)
    for name, changes in ((OLD_SETTINGS, by_name), ("config.json", by_id), ("generation_config.json", by_id)):
        if name in files:
            files = _written(files, name, _read(files, name) | changes)
    return dict(files)


def token_ids(files: Files) -> dict[str, int | None]:
    """For a model without a config.json. transformers' defaults would be those of some other tokenizer."""
    ids, settings = _ids(files), _read(files, SETTINGS)
    found = {}
    for role, usual in (("bos", "<s>"), ("eos", "</s>"), ("pad", "")):
        token = settings.get(f"{role}_token") or usual
        found[f"{role}_token_id"] = ids.get(token["content"] if isinstance(token, dict) else token) if token else None
    return found


def _ids(files: Files) -> dict[str, int]:
    tokenizer = _load(files)
    return {piece: number for number, piece in enumerate(tokenizer.pieces if tokenizer else ())}


def _load(files: Files) -> Tokenizer | None:
    with tempfile.TemporaryDirectory() as name:
        for file_name in set(TOKENIZER_FILES) & set(files):
            Path(name, file_name).write_bytes(files[file_name])
        return load_tokenizer(name) if has_tokenizer(Path(name)) else None


def _read(files: Files, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, b"{}")))
    except (ValueError, TypeError):
        raise UserError(f"the model's {name} is not a JSON object. Download it again.") from None


def _written(files: Files, name: str, content: dict[str, Any]) -> dict[str, bytes]:
    """A file whose meaning stays the same keeps its bytes."""
    if content == _read(files, name):
        return dict(files)
    return {**files, name: (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()}
