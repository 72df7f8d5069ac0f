"""`m3q eval`: its flags and its table."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from m3q import api
from m3q.cli import options
from m3q.cli.summary import table_lines
from m3q.cli.terminal import FAILED, Outcome, Terminal, conclude
from m3q.configs.budget import Cache
from m3q.configs.evaluation import KL, Backend, Evaluation
from m3q.configs.units import size_text


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, **more)


_TASKS, _GATES, _BACKENDS = "Tasks", "Gates, which exit with 1", "Back ends"


def evaluate(
    tasks: Annotated[
        list[str],
        _option(_TASKS, "kl, needle, or lm-eval's tasks, groups or YAML files, with commas between.", metavar="TASKS"),
    ],
    checkpoints: Annotated[
        list[str] | None,
        Argument(metavar="CKPT", help="Folders or hub ids.", show_default="the newest output here"),
    ] = None,
    reference: Annotated[
        str | None, Option(metavar="SRC", help="The original, or none.", show_default="from the manifest")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The report's folder.", show_default="NAME-eval-TASKS")
    ] = None,
    limit: Annotated[int | None, _option(_TASKS, "Samples of each task, and windows of each text for kl.")] = None,
    data: Annotated[Path | None, _option(_TASKS, "A folder with the tasks' rows, in place of the hub.")] = None,
    num_fewshot: Annotated[int | None, _option(_TASKS, "Examples in a prompt.", show_default="the task's")] = None,
    chat: Annotated[
        bool | None, _option(_TASKS, "Apply the chat template.", "--chat/--no-chat", show_default="to generate")
    ] = None,
    max_tokens: Annotated[
        int | None, _option(_TASKS, "For a reply.", show_default="the task's, and 16,384 more to reason")
    ] = None,
    temperature: Annotated[
        float | None, _option(_TASKS, "Sample the replies.", show_default="the task's, mostly 0")
    ] = None,
    seed: Annotated[int, _option(_TASKS, "For sampling the replies.")] = 0,
    text: Annotated[
        list[Path] | None,
        _option(
            _TASKS,
            "For kl and needle: a file, folder or dataset; may be repeated.",
            metavar="DATA",
            show_default="a built-in one",
        ),
    ] = None,
    seq_len: Annotated[int | None, _option(_TASKS, "Tokens in a window of kl.", show_default="by model")] = None,
    context: Annotated[
        list[str] | None, _option(_TASKS, "Lengths for needle, such as 8k,32k.", metavar="TOKENS")
    ] = None,
    allow_unsafe_code: Annotated[
        bool, _option(_TASKS, "Let a task run the code that the model writes.", "--allow-unsafe-code")
    ] = False,
    max_drop: Annotated[float | None, _option(_GATES, "The most that a score may drop: 0.02 is two points.")] = None,
    max_kl: Annotated[float | None, _option(_GATES, "The highest mean KL.")] = None,
    metric: Annotated[
        str | None, _option(_GATES, "Which score counts.", show_default="every right-or-wrong one")
    ] = None,
    backend: Annotated[Backend, _option(_BACKENDS, "kl always runs in torch.")] = Backend.AUTO,
    device: options.Device = "auto",
    cache: Annotated[
        Cache, _option(_BACKENDS, "The candidates' KV and indexer caches. auto is the budget's.")
    ] = Cache.AUTO,
    max_disk: Annotated[
        str | None,
        _option(_BACKENDS, "For kl: keep no more of a hub model on the disk, such as 100GB.", metavar="SIZE"),
    ] = None,
    url: Annotated[str | None, _option(_BACKENDS, "The candidate's server. Its key is M3Q_API_KEY.")] = None,
    reference_url: Annotated[
        str | None, _option(_BACKENDS, "The reference's server. Its key is M3Q_REFERENCE_API_KEY.")
    ] = None,
    api_model: Annotated[str | None, _option(_BACKENDS, "The candidate's name on its server.")] = None,
    reference_api_model: Annotated[str | None, _option(_BACKENDS, "The reference's name on its server.")] = None,
    timeout: Annotated[float, _option(_BACKENDS, "Seconds to wait for one reply.")] = Evaluation.timeout,
    vllm_args: Annotated[str, _option(_BACKENDS, "More arguments for `vllm serve`, in quotes.")] = "",
    fresh: Annotated[bool, Option("--fresh", help="Use no cached result.")] = False,
    update_card: Annotated[bool, Option("--update-card", help="Add the scores to the checkpoint's README.md.")] = False,
    as_json: options.JsonFlag = False,
    debug: options.DebugFlag = False,
) -> None:
    """Measure what checkpoints lost against their original. After an interruption, the same command goes on.

    Example: m3q eval A B C --tasks kl --reference SRC
    """
    settings = options.flags_for(Evaluation, locals())

    def work(terminal: Terminal) -> Outcome:
        names = checkpoints or [options.given_or_latest(None, terminal)]
        return _summary(api.evaluate(*names, output=output, progress=terminal, **settings))

    conclude(work, as_json=as_json, debug=debug, runs_layers=True)


def _summary(report: dict[str, Any]) -> Outcome:
    from m3q.eval.report.content import PAGE_FILE, PLOT_FILE
    from m3q.eval.report.rows import HEADINGS, comparison_table, rows_of

    def about(model: dict[str, Any]) -> str:
        name = f"{model['name']} with the adapter {model['adapter']}" if model["adapter"] else model["name"]
        return f"{name} ({size_text(model['total_bytes'])}, experts at {model['expert_bits']:.2f} bits)"

    lines = []
    for entry in report["checkpoints"]:
        lines += [f"Reference: {about(entry['reference'])}"] if entry["reference"] else []
        lines += [f"Candidate: {about(entry)}", "", *table_lines([HEADINGS, *rows_of(entry["results"])], left=2), ""]
    if comparison := comparison_table(report):
        lines += [*table_lines(comparison, left=2), ""]
    lines += [f"Note: {note}" for note in report["notes"]] + [f"Failed: {fault}" for fault in report["failures"]]
    lines += [f"Plot: {Path(report['output'], PLOT_FILE)}"] if comparison and KL in report["results"] else []
    lines.append(f"Report: {Path(report['output'], PAGE_FILE)}")
    return Outcome(report, "\n".join(lines), 0 if report["ok"] else FAILED)
