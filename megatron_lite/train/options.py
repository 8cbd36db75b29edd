"""What Megatron-LLM's flags can ask of a run and a recipe cannot."""

from dataclasses import dataclass, field

from megatron_lite.data.split import Part
from megatron_lite.data.tokenizer import Tokenizer


@dataclass(frozen=True)
class DataPath:
    """The prefixes that a --data_path draws from, and whether it gave them their weights."""

    drawn: dict[str, float]
    weighted: bool


@dataclass(frozen=True, kw_only=True)
class MegatronOptions:
    """A run that is given these also logs and validates at Megatron's moments."""

    # Its flags can add tokens that no file knows of.
    tokenizer: Tokenizer | None = None
    # Whole corpora, in place of the split's parts.
    held_out: dict[Part, DataPath] = field(default_factory=dict)
    # The parent is an earlier part of this same run, saved in another folder, so its schedule must hold.
    resumes_parent: bool = False
    # The learning rate starts again although the parent's clock is kept.
    restarts_rate: bool = False
    evaluate_only: bool = False
    pause_every: int | None = None
    pause_after_minutes: float | None = None
