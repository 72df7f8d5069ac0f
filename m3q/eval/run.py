"""`m3q eval`, from the top."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.ownership import output_folder, require_outside
from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder
from m3q.configs.evaluation import KL, NEEDLE, Backend, Evaluation
from m3q.configs.progress import Progress
from m3q.configs.units import duration_text
from m3q.errors import InputError
from m3q.eval.backends.choice import REFERENCE, Answerer
from m3q.eval.cache import first_day
from m3q.eval.comparison import require_metric, void_reason
from m3q.eval.conversation import ANSWER_TOKENS, Conversation, Prompt, Question
from m3q.eval.kl import KlTask
from m3q.eval.models import EvalModel, comparison_notes, find_references
from m3q.eval.report.card import require_cards, update_cards
from m3q.eval.report.content import Scored, report_of, require_no_strangers, write_report
from m3q.eval.tasks.graded import Suite
from m3q.eval.tasks.needle import NeedleSuite
from m3q.quantize.device import named_device


@torch.inference_mode()
def evaluate(
    names: Sequence[str], evaluation: Evaluation, folder: Path | None, *, progress: Progress
) -> tuple[Path, dict[str, Any]]:
    """Score the checkpoints against their references. Returns the report's folder and its content."""
    device, stems = named_device(evaluation.device), [Path(task).stem for task in evaluation.tasks]
    if set(evaluation.tasks) <= {KL, NEEDLE} and (evaluation.data or evaluation.num_fewshot is not None):
        progress.say("--data and --num-fewshot are for lm-eval's tasks, and have no effect here. See --text.")
    if evaluation.tasks == (KL,) and evaluation.temperature is not None:
        progress.say(f"{KL} samples nothing, so --temperature has no effect here.")
    sources = [Source.locate(name, any_format=True) for name in names]
    harness_tasks = _harness_tasks(evaluation)  # first, since opening a large model takes a while
    models = [EvalModel.of(source).as_candidate(evaluation.cache) for source in sources]
    originals = find_references(models, evaluation.reference, progress)
    references = {original: Scored(original) for original in originals if original}
    candidates = [
        Scored(model, references[each] if each else None) for model, each in zip(models, originals, strict=True)
    ]
    _require_consistent(evaluation, candidates)
    same = (each.model for each in candidates if each.reference and each.model.has_files_of(each.reference.model))
    baselines = [model for model in same if not model.fp8_caches]
    _require_able_to_fail(evaluation, models, baselines)
    own_notes = [f"{each.name} is its own reference, so its scores show no loss of its weights." for each in baselines]
    for note in own_notes:
        progress.say(note)
    folder = output_folder(names[0], folder, f"eval-{'-'.join(stems):.60}")
    for model in (*models, *references):
        require_outside(folder, model.source.folder)
    pairs = [(model, original or models[0]) for model, original in zip(models, originals, strict=True)]
    notes = [note for pair in pairs for note in comparison_notes(*pair, is_reference=bool(references))]

    with WorkFolder.locked(folder):
        require_no_strangers(folder, stems)
        groups = [[each for each in candidates if each.reference is one] for one in references.values()] or [candidates]
        kl_tasks = [_kl_task(group, evaluation, device, progress) for group in groups if KL in evaluation.tasks]
        exams = [_Exam.prepare(each, evaluation, harness_tasks, device) for each in groups if evaluation.tasks != (KL,)]
        if device.type == "cpu":
            _say_duration(exams, progress)
        for group, task in zip(groups, kl_tasks, strict=False):
            for each, result in zip(group, task.run([each.model for each in group], progress), strict=True):
                each.kl = result
            notes += task.notes
        for exam in exams:
            exam.run(progress)
        write_report(folder, report := report_of(candidates, evaluation, notes + own_notes), candidates)
    if evaluation.update_card:
        update_cards([model.source for model in models], report, progress)
    return folder, report


def _require_consistent(evaluation: Evaluation, candidates: Sequence[Scored]) -> None:
    references = {each.reference.model for each in candidates if each.reference}
    if not references and (evaluation.max_drop is not None or evaluation.reference_url):
        raise InputError("--max-drop and --reference-url need a reference. Name the original with --reference.")
    if evaluation.url and candidates[1:]:
        raise InputError("--url serves one checkpoint, and several are named. Evaluate them one at a time.")
    if evaluation.reference_url and len(references) > 1:
        raise InputError("--reference-url serves one original, and these have several. Evaluate them one at a time.")
    if evaluation.update_card:
        require_cards([each.model.source for each in candidates])


def _require_able_to_fail(evaluation: Evaluation, models: Sequence[EvalModel], baselines: Sequence[EvalModel]) -> None:
    """Refuse a gate that would pass whatever it was given. `baselines` are the models that equal their references."""
    if evaluation.url and evaluation.tasks == (KL,) and evaluation.kl_bound is not None:
        raise InputError(
            f"{KL} runs on the checkpoint's files, so this gate would not test the server at --url. "
            "Gate a task such as gsm8k with --max-drop, or drop --url."
        )
    has_server = evaluation.url or evaluation.reference_url
    gates_files = evaluation.kl_bound is not None or (evaluation.max_drop is not None and not has_server)
    if gates_files and len(baselines) == len(models):
        raise InputError(
            f"{models[0].name} has the same files as its reference, and a gate cannot fail a model against itself. "
            "Name its original with --reference."
        )


def _kl_task(group: Sequence[Scored], evaluation: Evaluation, device: torch.device, progress: Progress) -> KlTask:
    if not (reference := group[0].reference):
        raise InputError(f"{KL} compares two models. Name the original with --reference.")
    return KlTask.prepare(evaluation, [each.model for each in group], reference.model, device, progress)


@dataclass(frozen=True)
class _Exam:
    """The tasks that ask questions, for one reference and its candidates. All get the reference's tokens."""

    suites: list[Suite]
    questions: list[Question]
    answerers: list[tuple[Scored, Answerer]]

    @classmethod
    def prepare(
        cls, group: Sequence[Scored], evaluation: Evaluation, harness_tasks: Mapping[str, Any], device: torch.device
    ) -> "_Exam":
        # A candidate's server is asked last, so that no later failure leaves all its answers to a resumed run.
        reference = group[0].reference
        scored = [reference, *group] if reference else list(group)
        first, longest = scored[0].model, min(each.model.index.architecture.longest_context for each in scored)
        tags = first.index.family.thinking_tags
        conversation = Conversation(
            first.tokenizer,
            tags,
            longest,
            evaluation.max_tokens,
            first_day(first),
            evaluation.temperature,
            evaluation.seed,
        )
        answerers = [
            Answerer.choose(each.model, evaluation, conversation, device, REFERENCE if each is reference else "")
            for each in scored
        ]
        if reference:
            answerers[0].require_distinct(answerers[1])
        is_slow = device.type == "cpu" and any(answerer.backend is not Backend.API for answerer in answerers)
        suites = _suites(evaluation, harness_tasks, conversation, is_slow)
        if evaluation.metric:
            require_metric(evaluation.metric, dict.fromkeys(name for suite in suites for name in suite.metric_names))
        questions = list(dict.fromkeys(question for suite in suites for question in suite.questions))
        for answerer in answerers:
            answerer.require_able(questions)
        return cls(suites, questions, list(zip(scored, answerers, strict=True)))

    def run(self, progress: Progress) -> None:
        for scored, answerer in self.answerers:
            answers = answerer.answer(self.questions, progress)
            scored.backend = {**answerer.settings, "why": answerer.why}
            for suite in self.suites:
                scored.graded |= (graded := suite.grade(answers))
                if any(void_reason(each) for each in graded.values() if not each.is_member):
                    answerer.distrust(suite.questions)
            answerer.finish()


def _say_duration(exams: Sequence[_Exam], progress: Progress) -> None:
    times = [seconds for exam in exams for _, each in exam.answerers if (seconds := each.seconds_for(exam.questions))]
    if not times:
        return
    questions, models = exams[0].questions, f" for the {len(times)} models" if times[1:] else ""
    budget = max((each.max_tokens for each in questions if isinstance(each, Prompt)), default=0)
    replies = f", if replies have {min(budget, ANSWER_TOKENS)} tokens" if budget else ""
    replies += f"; they may have {budget:,}" if budget > ANSWER_TOKENS else ""
    progress.say(
        f"With no GPU, the questions will take about {duration_text(max(sum(times), 1))}{models}{replies}. "
        "--limit N takes only the first N samples of each task."
    )


def _harness_tasks(evaluation: Evaluation) -> dict[str, Any]:
    if not (names := [name for name in evaluation.tasks if name not in (KL, NEEDLE)]):
        return {}
    from m3q.eval.tasks.catalogue import load_tasks  # lm-eval takes seconds to import

    return load_tasks(names, evaluation)


def _suites(
    evaluation: Evaluation, harness_tasks: Mapping[str, Any], conversation: Conversation, is_slow: bool
) -> list[Suite]:
    suites: list[Suite] = []
    if harness_tasks:
        from m3q.eval.tasks.harness import HarnessSuite

        suites += [HarnessSuite(*pair, evaluation, conversation) for pair in harness_tasks.items()]
    return suites + ([NeedleSuite(evaluation, conversation, is_slow)] if NEEDLE in evaluation.tasks else [])
