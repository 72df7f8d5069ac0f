"""`m3q eval`, from the top."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from m3q.checkpoint.source import Source
from m3q.checkpoint.work import WorkFolder, output_folder, require_outside
from m3q.configs.evaluation import KL, NEEDLE, Backend, Evaluation
from m3q.configs.progress import Progress
from m3q.errors import InputError
from m3q.eval.backends.choice import Answerer
from m3q.eval.cache import first_day
from m3q.eval.comparison import require_metric
from m3q.eval.conversation import Conversation
from m3q.eval.kl.task import KlTask
from m3q.eval.report.card import add_scores, require_own_card
from m3q.eval.report.content import Scored, report_of
from m3q.eval.report.files import require_no_strangers, write_report
from m3q.eval.subjects import Subject, comparison_notes, find_reference
from m3q.eval.tasks.graded import Suite
from m3q.eval.tasks.needle import NeedleSuite
from m3q.tuning.device import named_device


@torch.inference_mode()
def evaluate(
    names: Sequence[str], evaluation: Evaluation, folder: Path | None, *, progress: Progress
) -> tuple[Path, dict[str, Any]]:
    """The report's folder, and its content."""
    device, label = named_device(evaluation.device), "-".join(Path(task).stem for task in evaluation.tasks)
    if set(evaluation.tasks) <= {KL, NEEDLE} and (evaluation.data or evaluation.num_fewshot is not None):
        progress.say("--data and --num-fewshot are for lm-eval's tasks, and have no effect here. See --text.")
    candidates = [Subject.of(Source.locate(name)) for name in names]
    reference = find_reference(candidates, evaluation.reference, progress)
    _require_consistent(evaluation, candidates, reference)
    folder = output_folder(names[0], folder, f"eval-{label:.60}")
    for subject in filter(None, (*candidates, reference)):
        require_outside(folder, subject.source.folder)
    speaker = reference or candidates[0]
    notes = [note for candidate in candidates for note in comparison_notes(candidate, speaker)]

    with WorkFolder.locked(folder):
        require_no_strangers(folder)
        kl = KlTask.prepare(evaluation, candidates, reference, device) if KL in evaluation.tasks else None
        scored = [Scored(subject) for subject in (*candidates, reference) if subject]
        if evaluation.tasks != (KL,):
            _answer_and_grade(scored, reference is not None, speaker, evaluation, device, progress)
        if kl:
            notes += kl.notes
            for each, result in zip(scored, kl.run(candidates, progress), strict=False):
                each.kl = result
        report = report_of(scored[: len(candidates)], scored[-1] if reference else None, evaluation, notes)
        write_report(folder, report, scored)
    for candidate, entry in zip(candidates, report["checkpoints"], strict=True) if evaluation.update_card else ():
        add_scores(candidate.source.folder, entry["results"], report["reference"])
    return folder, report


def _require_consistent(evaluation: Evaluation, candidates: Sequence[Subject], reference: Subject | None) -> None:
    if not reference and (evaluation.max_drop is not None or evaluation.reference_url):
        raise InputError("--max-drop and --reference-url need a reference. Name the original with --reference.")
    if evaluation.url and candidates[1:]:
        raise InputError("--url serves one checkpoint, and several are named. Evaluate them one at a time.")
    for candidate in candidates if evaluation.update_card else ():
        require_own_card(candidate.source)


def _answer_and_grade(
    scored: Sequence[Scored],
    has_reference: bool,
    speaker: Subject,
    evaluation: Evaluation,
    device: torch.device,
    progress: Progress,
) -> None:
    """The reference comes last in `scored`. `speaker` lends its tokenizer and template to all."""
    longest = min(each.subject.survey.architecture.longest_context for each in scored)
    tags, day = speaker.survey.family.thinking_tags, first_day(speaker.fingerprint)
    conversation = Conversation(speaker.tokenizer, tags, longest, evaluation.max_tokens, day)
    roles = ["reference_" if has_reference and each is scored[-1] else "" for each in scored]
    answerers = [
        Answerer.choose(each.subject, evaluation, conversation, device, role)
        for each, role in zip(scored, roles, strict=True)
    ]
    is_slow = device.type == "cpu" and any(answerer.backend is not Backend.API for answerer in answerers)
    suites = _suites(evaluation, conversation, is_slow)
    if evaluation.metric:
        require_metric(evaluation.metric, dict.fromkeys(name for suite in suites for name in suite.metric_names))
    questions = list(dict.fromkeys(question for suite in suites for question in suite.questions))
    for answerer in answerers:
        answerer.require_able(questions)
    for each, answerer in zip(scored, answerers, strict=True):
        answers = answerer.answer(questions, progress)
        each.backend = {**answerer.settings, "why": answerer.why}
        each.graded = {name: graded for suite in suites for name, graded in suite.grade(answers).items()}


def _suites(evaluation: Evaluation, conversation: Conversation, is_slow: bool) -> list[Suite]:
    suites: list[Suite] = []
    if names := [name for name in evaluation.tasks if name not in (KL, NEEDLE)]:
        from m3q.eval.tasks.catalogue import load_tasks  # lm-eval takes seconds to import
        from m3q.eval.tasks.harness import HarnessSuite

        suites += [HarnessSuite(*pair, evaluation, conversation) for pair in load_tasks(names, evaluation).items()]
    return suites + ([NeedleSuite(evaluation, conversation, is_slow)] if NEEDLE in evaluation.tasks else [])
