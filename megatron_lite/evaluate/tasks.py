"""Multiple-choice tasks, through lm-eval. Importing this module needs the `lm-eval` extra."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.tasks import TaskManager

from megatron_lite.errors import UserError, suggest
from megatron_lite.evaluate.results import TaskScores
from megatron_lite.evaluate.scorer import Query, Scorer

# Whether the right answer is the likeliest: outright, per character, per byte, or against its likelihood alone.
_METRICS = ("acc", "acc_norm", "acc_bytes", "acc_mutual_info")
_ONLY_MULTIPLE_CHOICE = (
    "only multiple-choice tasks run here. For the others, `export` the model and use lm-eval itself."
)


class _Adapter(TemplateLM):
    def __init__(self, scorer: Scorer) -> None:
        super().__init__()
        self._scorer = scorer

    @property
    def eot_token_id(self) -> int:
        return self._scorer.tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        return (self._scorer.opening or [self.eot_token_id])[0]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        ids = self._scorer.tokenizer.encode(string)
        return ids[len(self._scorer.opening) :] if add_special_tokens is False else ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        limit, queries = self._scorer.seq_length, []
        for _texts, context, answer in requests:
            if len(answer) > limit:
                raise UserError(f"an answer has {len(answer)} tokens, more than --seq-length {limit}. Raise that.")
            # A long question loses its beginning.
            queries.append(Query([*(context or [self.prefix_token_id]), *answer][-limit - 1 :], len(answer)))
        # The second value says whether the answer is the greedy one, which none of our metrics reads.
        return [(-nats, False) for nats in self._scorer.nats(queries)]

    def loglikelihood_rolling(self, requests: Any, **_: Any) -> list[float]:
        raise UserError(_ONLY_MULTIPLE_CHOICE)

    def generate_until(self, requests: Any, **_: Any) -> list[str]:
        raise UserError(_ONLY_MULTIPLE_CHOICE)


def score_tasks(scorer: Scorer, names: Sequence[str], folder: Path | None, shots: int | None) -> dict[str, TaskScores]:
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not set(names) <= set(manager.all_tasks):
        # Indexing lm-eval's own thousands of tasks takes seconds.
        manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(f"there is no task '{name}'. {suggest(name, manager.all_tasks)}")
    try:
        tasks = manager.load(list(names))["tasks"]
    except Exception as error:  # Whatever a task's YAML, templates or data set raise.
        raise UserError(f"lm-eval cannot load {', '.join(names)}: {error}") from None
    for name, task in tasks.items():
        if task.OUTPUT_TYPE != "multiple_choice":
            raise UserError(f"'{name}' is a {task.OUTPUT_TYPE} task, and {_ONLY_MULTIPLE_CHOICE}")
    found = simple_evaluate(
        _Adapter(scorer), tasks=list(tasks.values()), task_manager=manager, num_fewshot=shots, bootstrap_iters=0
    )
    return {name: _scores(name, samples) for name, samples in found["samples"].items()}


def _scores(name: str, samples: list[dict[str, Any]]) -> TaskScores:
    samples = sorted(samples, key=lambda sample: sample["doc_id"])
    metrics = {metric: [float(sample[metric]) for sample in samples] for metric in _METRICS if metric in samples[0]}
    if not metrics:
        raise UserError(f"the task '{name}' has none of the metrics {', '.join(_METRICS)}. Add one to its metric_list.")
    asked = "".join(sample["doc_hash"] + sample["prompt_hash"] for sample in samples)
    return TaskScores(digest=hashlib.sha256(asked.encode()).hexdigest()[:32], metrics=metrics)
