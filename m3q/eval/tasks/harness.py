"""Run a task or group of lm-eval's. Its own code builds the prompts and gives the scores."""

import os
import random
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from m3q.configs.evaluation import Evaluation
from m3q.errors import InputError
from m3q.eval.conversation import Answers, Continuation, Conversation, Likelihood, Question, Reply
from m3q.eval.tasks.graded import Case, Graded, Metric, pooled
from m3q.eval.tasks.packages import naming_what_is_missing

_ROLLING_WINDOW = 8192  # a whole context of MiniMax's would be a million tokens
NUMERIC = "numeric,m3q"  # in lm-eval's form, so that it reads as a score with a filter of its own
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/[1-9]\d*)?|(?<![\w.])-?\$?\.\d+"
)
_LATEX = {"{,}": ",", ",\\!": ",", "\\,": "", "\\$": "$", "−": "-"}
_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_STARTS_A_NUMBER = r"[\s*$:]*(?=-?\$?\.?\d)"
# The strongest first. Markdown's headings begin with #### too, as in "#### Step 2" and "#### 2. Add them".
_FINAL_ANSWERS = (
    re.compile(rf"\\boxed\s*\{{((?:[^{{}}]|\{{[^{{}}]*\}})*)|####{_STARTS_A_NUMBER}(?!\d+[.):] +\S.*\n\s*\S)(.*)"),
    re.compile(rf"\banswer(?: is|\**:){_STARTS_A_NUMBER}(?!\d+[.)] +\S.*\n\s*\S)(.*)", re.IGNORECASE),
)
_BOLD, _ASIDE = re.compile(r"\*\*(.+?)\*\*"), re.compile(r"(?<=\s)\([^()]*\)")
_LABEL_FILTERS = ("map", "multi_choice_regex")


class HarnessSuite:
    def __init__(self, name: str, loaded: dict[str, Any], evaluation: Evaluation, conversation: Conversation) -> None:
        self._name, self._loaded, self._conversation = name, loaded, conversation
        if evaluation.chat and not conversation.template:
            raise InputError("--chat was given, but the model has no chat template. Drop the flag.")
        # A reasoning model's template ends inside its reasoning, where no option of a multiple choice is likely.
        generates = any(task.OUTPUT_TYPE == "generate_until" for task in loaded["tasks"].values())
        is_chat = bool(conversation.template) and (generates if evaluation.chat is None else evaluation.chat)
        self._settings = {"limit": evaluation.limit, "apply_chat_template": is_chat, "fewshot_as_multiturn": True}

        listener = HarnessModel(conversation)
        self._seed()
        for task in loaded["tasks"].values():
            with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):  # a progress bar for each task
                task.build_all_requests(
                    **self._settings, chat_template=listener.apply_chat_template if is_chat else None
                )
            requests: dict[str, list[Any]] = defaultdict(list)
            for request in task.instances:
                requests[request.request_type] += [request] * request.repeats
            for kind, alike in requests.items():
                getattr(listener, kind)(alike)
        self.questions = listener.asked
        self._is_numeric = {name: has_numeric_answers(task) for name, task in loaded["tasks"].items()}

    @property
    def metric_names(self) -> list[str]:
        own = [name for task in self._loaded["tasks"].values() for name in _metric_names(task)]
        return own + [NUMERIC] * any(self._is_numeric.values())

    def grade(self, answers: Answers) -> dict[str, Graded]:
        model = HarnessModel(self._conversation, answers)
        self._seed()
        with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere), naming_what_is_missing(self._name):
            found = evaluate(model, self._loaded, **self._settings, bootstrap_iters=0, confirm_run_unsafe_code=True)
        tasks = {
            name: replace(
                _graded(task, found["results"][name], found["samples"][name], model, self._is_numeric[name]),
                prompting={"shots": task.get_config("num_fewshot"), "chat": self._settings["apply_chat_template"]},
            )
            for name, task in self._loaded["tasks"].items()
        }
        members = {name: [t.task_name for t in g.get_all_tasks()] for name, g in self._loaded["groups"].items()}
        if not members and len(tasks) > 1:  # a tag
            members = {self._name: list(tasks)}
        groups = {
            name: pooled([tasks[member] for member in names], _scores(found["results"].get(name, {})))
            for name, names in members.items()
        }
        scored = {name: graded for name, graded in (groups | tasks).items() if graded.metrics}
        whole = next(iter(groups), None)  # the outermost
        return {name: replace(graded, is_member=whole in scored and name != whole) for name, graded in scored.items()}

    def _seed(self) -> None:
        """Prompts are built once to be asked and again for each model's marks, and some are built by chance."""
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        if langdetect := sys.modules.get("langdetect"):  # ifeval's marks would differ for the same reply
            langdetect.DetectorFactory.seed = DEFAULT_RANDOM_SEED
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)


def _metric_names(task: Any) -> list[str]:
    """The names of the scores that the task declares."""
    filters = [each["name"] for each in task.get_config("filter_list") or ()] or ["none"]
    return [f"{metric},{name}".removesuffix(",none") for name in filters for metric in task.aggregation()]


def _scores(results: dict[str, Any]) -> dict[str, float]:
    """Collect the scores by `metric,filter`, as lm-eval names them, or by the metric alone if there is no filter."""
    return {
        key.removesuffix(",none"): float(value)
        for key, value in results.items()
        if "," in key and "_stderr," not in key and not isinstance(value, str | dict | None)
    }


def _graded(
    task: Any, results: dict[str, Any], log: list[dict[str, Any]], model: "HarnessModel", is_numeric: bool
) -> Graded:
    metrics = {}
    for key, score in _scores(results).items():
        name, _, filter_name = key.partition(",")
        items = [row[name] for row in log if row["filter"] == (filter_name or "none") and name in row]
        items = [item.item() if getattr(item, "shape", None) == () else item for item in items]
        metric = Metric(score, items, higher_is_better=task.higher_is_better().get(name) is not False)
        metrics[key] = replace(metric, aggregate=task.aggregation().get(name, metric.aggregate))

    rows = [row for row in log if row["filter"] == log[0]["filter"]]
    questions = [str(task.doc_to_text(row["doc"])) for row in rows]
    if task.OUTPUT_TYPE != "generate_until":
        return Graded(metrics, [Case(text, *_choices(row)) for text, row in zip(questions, rows, strict=True)], log=log)

    replies = {request.doc_id: model.replies[id(request)] for request in task.instances}
    for row in log:
        row["replies"], row["finished"] = zip(*replies[row["doc_id"]], strict=True)
    if is_numeric:
        golds = (gold_number(str(row["target"])) for row in rows)
        stated = (stated_number(row["resps"][0][0]) if row["finished"][0] else None for row in rows)
        metrics[NUMERIC] = Metric.share([number == gold for number, gold in zip(stated, golds, strict=True)])
    cases = [Case(text, str(row["target"]), row["replies"][0]) for text, row in zip(questions, rows, strict=True)]
    unanswered = sum(not (row["finished"][0] and row["resps"][0][0].strip()) for row in rows)
    return Graded(metrics, cases, sum(not all(row["finished"]) for row in rows), log, unanswered)


def _choices(row: dict[str, Any]) -> tuple[str, str]:
    """The right option, and every option with its log-likelihood."""
    options, target = [str(arguments[-1]).strip() for arguments in row["arguments"]], row["target"]
    scores = (found[0][0] if isinstance(found[0], tuple) else found[0] for found in row["resps"])
    lines = (f"{score:.2f}  {option}" for score, option in zip(scores, options, strict=True))
    return options[target] if isinstance(target, int) and 0 <= target < len(options) else str(target), "\n".join(lines)


class HarnessModel(TemplateLM):
    """The model that lm-eval sees. It turns requests into questions, and looks their answers up."""

    def __init__(self, conversation: Conversation, answers: Answers | None = None) -> None:
        """With no answers it only notes the questions."""
        super().__init__()
        self._conversation, self._answers = conversation, answers
        self.asked: list[Question] = []
        self.replies: dict[int, list[tuple[str, bool]]] = {}  # by a request's id: each text, and whether it is finished

    tokenizer_name = "m3q"

    @property
    def eot_token_id(self) -> int:
        return self._conversation.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self._conversation.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self._conversation.render(chat_history, add_generation_prompt)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._conversation.encode(string, add_special_tokens is not False)

    def loglikelihood(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[Likelihood]:
        return super().loglikelihood(requests, disable_tqdm=True)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Likelihood]:
        return [self._likelihood(context, continuation) for _, context, continuation in requests]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[float]:
        def total(text: str) -> float:
            length = min(self._conversation.longest_context - 2, _ROLLING_WINDOW)
            windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, length, context_len=1)
            return sum(self._likelihood(*make_disjoint_window(window)).logprob for window in windows)

        return [total(*request.args) for request in requests]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = True) -> list[str]:
        answers, repeats = [], Counter[int]()
        for request in requests:
            text, settings = request.args
            prompt = self._conversation.prompt(text, settings, repeat=repeats[id(request)])
            repeats[id(request)] += 1
            reply = self._ask(prompt, Reply("", hit_limit=False))
            answer, is_finished = self._conversation.read(prompt, reply)
            self.replies.setdefault(id(request), []).append((reply.text, is_finished))
            answers.append(answer)
        return answers

    def _likelihood(self, context: list[int], continuation: list[int]) -> Likelihood:
        tokens = tuple(context + continuation)[1 - self._conversation.longest_context :]
        question = Continuation(tokens, min(len(continuation), len(tokens) - 1))
        return self._ask(question, Likelihood(0.0, is_greedy=False))

    def _ask(self, question: Question, blank: Any) -> Any:
        self.asked.append(question)
        return blank if self._answers is None else self._answers[question]


def has_numeric_answers(task: Any) -> bool:
    """Whether an lm-eval task matches its replies against numbers, in every row, whatever --limit takes.

    A target that is a number does not show it: ifeval's is a placeholder, and others' are the indices of options.
    """
    steps = [step.get("function") for each in task.get_config("filter_list") or () for step in each["filter"]]
    if (
        task.OUTPUT_TYPE != "generate_until"
        or "exact_match" not in task.aggregation()
        or task.get_config("doc_to_choice") is not None
        or any(step in _LABEL_FILTERS for step in steps)
        or any(gold_number(str(task.doc_to_target(row))) is None for row in task.eval_docs)
    ):
        return False
    return not task.get_config("process_results") or _credits_its_target(task, task.eval_docs[0])


def _credits_its_target(task: Any, row: dict[str, Any]) -> bool:
    gold = gold_number(str(task.doc_to_target(row)))
    try:
        return any(task.process_results(row, [reply])["exact_match"] for reply in (f"{gold}", f"$\\boxed{{{gold}}}$"))
    except Exception:  # a task is a program, and may raise anything
        return False


def gold_number(target: str) -> Decimal | None:
    """Parse a target that is a number, or return None. Digits with a leading zero are a code."""
    found = _NUMBER.fullmatch(target.rpartition("####")[2].strip())
    return _value(found[0]) if found and not re.match(r"0\d", found[0]) else None


def stated_number(answer: str) -> Decimal | None:
    """The last number that is marked as the answer; or else the last of all, where one in bold on its line wins."""
    for written, plain in _LATEX.items():
        answer = answer.replace(written, plain)
    answer = _FRACTION.sub(r"\1/\2", answer)
    for pattern in _FINAL_ANSWERS:
        for marked in reversed(list(pattern.finditer(answer))):
            statement = _ASIDE.sub("", marked[marked.lastindex or 0]).partition(". ")[0]
            if found := _NUMBER.search(statement.rpartition("=")[2]):
                return _value(found[0])
    line = next((line for line in reversed(answer.splitlines()) if _NUMBER.search(line)), "")
    bold = [text for text in _BOLD.findall(line) if not text.endswith(":") and f"{text}**:" not in line]
    for text in (" ".join(bold), _ASIDE.sub("", line), line):
        if numbers := _NUMBER.findall(text):
            return _value(numbers[-1])
    return None


def _value(text: str) -> Decimal:
    numerator, _, denominator = text.replace(",", "").replace("$", "").partition("/")
    return Decimal(numerator) / Decimal(denominator) if denominator else Decimal(numerator)
