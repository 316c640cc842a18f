"""Format the terminal output of `learn`."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jev_gguf.offline.evaluation.metrics import Example, compute_metrics
from jev_gguf.offline.fitting.model_selection import FOLD_COUNT, FitResult

MIN_RECOMMENDED_EXAMPLES = 5
LOW_RECALL_THRESHOLD = 0.7
_MAX_LIST_ITEMS = 12


def iter_summary_lines(results: Sequence[FitResult]) -> Iterator[str]:
    evaluated = [result for result in results if result.out_of_fold]
    for result in evaluated:
        yield from ("", _format_heading(result), *_iter_table_lines(result))
        if options := _list_options_needing_examples(result):
            yield f"  More examples would help: {_format_list(options)}"
    skipped = [result for result in results if not result.out_of_fold]
    for result in skipped[:_MAX_LIST_ITEMS]:
        yield from ("", _format_heading(result))
    if len(skipped) > _MAX_LIST_ITEMS:
        yield (
            f"{len(skipped) - _MAX_LIST_ITEMS} more questions were not fitted. "
            "Each distinct wording of a question is counted separately."
        )
    if evaluated:
        yield from ("", f"Metrics are from {FOLD_COUNT}-fold cross-validation. Confirm with `eval` on other rows.")


def _format_heading(result: FitResult) -> str:
    outcome = f"learned {result.outcome}" if result.probe else f"keeps the original answer: {result.outcome}"
    return f"{result.examples[0].question.id} ({len(result.examples)} labels) {outcome}"


def _iter_table_lines(result: FitResult) -> Iterator[str]:
    def format_row(name: str, examples: Sequence[Example]) -> str:
        metrics = compute_metrics(examples)
        return f"  {name:<22}{metrics.accuracy:>9.1%}{metrics.log_loss:>10.3f}{metrics.calibration_error:>19.1%}"

    majority_count = max(Counter(example.label_index for example in result.examples).values())
    yield f"  {'':<22}{'accuracy':>9}{'log loss':>10}{'calibration error':>19}"
    yield f"  {'Majority baseline':<22}{majority_count / len(result.examples):>9.1%}"
    yield format_row("Before", result.examples)
    yield format_row("After" if result.probe else "Best fit (rejected)", result.out_of_fold or [])


def _list_options_needing_examples(result: FitResult) -> list[str]:
    counts = Counter(example.label_index for example in result.examples)
    true_positives = Counter(example.label_index for example in result.out_of_fold or () if example.correct)
    options = []
    for index, name in sorted(enumerate(result.examples[0].question.names), key=lambda option: counts[option[0]]):
        if not counts[index]:
            options.append(f"{name} (none{', so it will rarely be predicted' if result.probe else ''})")
        elif counts[index] < MIN_RECOMMENDED_EXAMPLES or (
            result.probe and true_positives[index] < LOW_RECALL_THRESHOLD * counts[index]
        ):
            options.append(f"{name} ({true_positives[index]} of {counts[index]} correct)")
    return options


def _format_list(names: list[str]) -> str:
    remaining_count = len(names) - _MAX_LIST_ITEMS
    return "; ".join(names[:_MAX_LIST_ITEMS]) + (f"; and {remaining_count} more" if remaining_count > 0 else "")
