"""The `kl` task, from the top."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from filelock import FileLock

from m3q.checkpoint.disk import require_disk
from m3q.checkpoint.work import Store
from m3q.configs.evaluation import KL, Backend, Evaluation
from m3q.configs.manifest import Manifest
from m3q.configs.progress import Progress
from m3q.errors import InputError
from m3q.eval.cache import cache_folder, digest
from m3q.eval.kl.divergence import divergence
from m3q.eval.kl.trace import SAMPLED_TOKENS, Trace
from m3q.eval.statistics import resampled_interval
from m3q.eval.subjects import Subject
from m3q.eval.tasks.graded import Metric
from m3q.eval.text import text_windows
from m3q.models.stream import compute_dtype

_WINDOW = {"cuda": 2048, "cpu": 512}
_TOKENS = {"cuda": 32_768, "cpu": 4096}
_TRACE = "trace"


@dataclass(frozen=True)
class KlTask:
    reference: Subject
    windows: torch.Tensor
    device: torch.device
    notes: list[str]
    text_name: str
    fresh: bool

    @classmethod
    def prepare(
        cls, evaluation: Evaluation, candidates: Sequence[Subject], reference: Subject | None, device: torch.device
    ) -> "KlTask":
        if not reference:
            raise InputError(f"{KL} compares two models. Name the original with --reference.")
        architecture, notes = reference.survey.architecture, []
        if odd := next(
            (each for each in candidates if each.survey.architecture.shapes() != architecture.shapes()), None
        ):
            raise InputError(f"{odd.name} and {reference.name} differ in shape. Give its own original as --reference.")
        reach = architecture.indexer.reach if architecture.indexer else 0
        length = evaluation.seq_len or min(max(_WINDOW[device.type], 2 * reach), architecture.longest_context)
        if length > architecture.longest_context:
            raise InputError(f"--seq-len is {length:,}. The model takes {architecture.longest_context:,} at most.")
        count = evaluation.limit or max(_TOKENS[device.type] // length, 1)
        manifests = (Manifest.of(each.source.folder) for each in candidates)
        seen = [manifest.calibration for manifest in manifests if manifest and manifest.calibration]
        windows = torch.tensor(
            text_windows(evaluation.text, reference.tokenizer, count, length, architecture.vocab_size, seen)
        )
        if windows.shape[1] < length and evaluation.seq_len:
            raise InputError(
                f"The text has {windows.numel():,} tokens, fewer than --seq-len {length}. Give a longer --text."
            )
        length, tokens = windows.shape[1], windows.numel()
        if len(windows) < (evaluation.limit or 0):
            notes.append(f"{KL}: the text fills only {len(windows)} of the {count} windows asked for.")
        if length <= reach:
            notes.append(f"{KL}: the indexer acts only past {reach:,} tokens, and the windows have {length:,}.")
        if evaluation.url or evaluation.reference_url or evaluation.backend is Backend.VLLM:
            notes.append(f"{KL}: it ran in torch, on the checkpoints' files, and says nothing about any server.")
        if evaluation.max_drop is not None and evaluation.kl_bound is None:
            notes.append(f"{KL}: beside other tasks, --max-drop does not gate it. --max-kl does.")
        name = evaluation.text.name if evaluation.text else "the built-in text"
        task = cls(reference, windows, device, notes, name, evaluation.fresh)
        numbers = (architecture.layers * min(SAMPLED_TOKENS, tokens) + 2 * tokens) * architecture.hidden_size
        downloads = {each.source.folder: each.source.missing_bytes() for each in (*candidates, reference)}
        require_disk([(task._store(reference, compute_dtype(device)).folder, 2 * 4 * numbers), *downloads.items()])
        return task

    def run(self, candidates: Sequence[Subject], progress: Progress) -> list[dict[str, Any]]:
        dtype = compute_dtype(self.device)
        other = torch.float32 if dtype == torch.bfloat16 else torch.bfloat16
        progress.say(f"{KL}: {len(self.windows)} × {self.windows.shape[1]} tokens of {self.text_name}.")
        with self._trace(self.reference, dtype) as reference:
            if self.fresh:
                reference.store.discard("")
            reference.record("Reference", progress)
            floor = self._against(reference, self.reference, other, "Noise floor", progress)
            found = [
                self._against(
                    reference, each, dtype, f"Candidate {number}" if candidates[1:] else "Candidate", progress
                )
                for number, each in enumerate(candidates, 1)
            ]
        about: dict[str, Any] = {"text": self.text_name, "text_digest": digest(self.windows.tolist())}
        about["precision"] = {"compared": _name(dtype), "noise_floor": _name(other)}
        return [self._result(each, floor) | about for each in found]

    def _against(
        self, reference: Trace, subject: Subject, dtype: torch.dtype, title: str, progress: Progress
    ) -> dict[str, Any]:
        """Only the reference's trace is worth its disk. Of the others, the result is kept, in the reference's store."""
        name = f"{digest(subject.fingerprint, _name(dtype))}.json"
        if reference.store.has(name):
            progress.say(f"{title}: cached.")
        elif (subject.fingerprint, dtype) == (self.reference.fingerprint, reference.dtype):
            reference.store.save_record(name, divergence(reference, reference))
        else:
            own = Store(reference.store.folder / name.removesuffix(".json"))
            (trace := Trace(subject, self.windows, self.device, dtype, own)).record(title, progress)
            reference.store.save_record(name, divergence(trace, reference))
            own.discard("")
        return reference.store.load_record(name)

    def _result(self, found: dict[str, Any], floor: dict[str, Any]) -> dict[str, Any]:
        by_window, (count, length) = found.pop("by_window"), self.windows.shape
        result = {"metric": "mean KL", "candidate": found["mean"], "reference": 0.0, "delta": found["mean"]}
        result |= {"interval": resampled_interval(Metric(fmean(by_window), by_window)), "higher_is_better": False}
        noise = {key: floor[key] for key in ("mean", "p99", "top1_agreement", "layers")}
        return result | {"samples": count, "seq_len": length, **found, "noise_floor": noise}

    def _store(self, subject: Subject, dtype: torch.dtype) -> Store:
        key = {"windows": digest(self.windows.tolist()), "device": self.device.type, "dtype": _name(dtype)}
        return Store(cache_folder(model=subject.fingerprint, **key))

    @contextmanager
    def _trace(self, subject: Subject, dtype: torch.dtype) -> Iterator[Trace]:
        folder = self._store(subject, dtype).folder
        with FileLock(folder / "lock"):  # a second run waits, and then finds the work done
            yield Trace(subject, self.windows, self.device, dtype, Store(folder / _TRACE))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
