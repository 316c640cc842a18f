"""Record a checkpoint's float32 answers for `jev-gguf verify`: python -m convert.record SOURCE --out FILE

SOURCE is a checkpoint directory or a hub name. Needs `pip install ".[reference]"`, and 4 bytes of RAM per parameter.
"""

import logging
from pathlib import Path

import click

from convert.prompts import create_chat_prompter, create_onejev_prompter
from jev_gguf.common.files import commit_file
from jev_gguf.common.progress import track_progress
from jev_gguf.conversion.model_layout import build_model_layout
from jev_gguf.errors import JevError, ModelError
from jev_gguf.models import fetch_checkpoint
from jev_gguf.offline.fidelity.corpus import build_corpus
from jev_gguf.offline.fidelity.record import RecordedCase, ReferenceRecord, detect_modality
from jev_gguf.settings import Settings


def record_answers(source: str, settings: Settings) -> ReferenceRecord:
    try:
        from convert.reference import COMPUTED_BY, ReferenceModel
    except ImportError as error:
        raise ModelError(f'recording needs {error.name}; run pip install ".[reference]"') from error
    directory = fetch_checkpoint(source, settings)
    layout = build_model_layout(directory)
    template = layout.text.fields.get("tokenizer.chat_template")
    if layout.format != "onejev" and not template:
        raise ModelError(f"{source} has no chat template; record an instruct model")
    reference = ReferenceModel(directory)
    if layout.format == "onejev":
        prompter = create_onejev_prompter(reference.tokenizer)
    else:
        prompter = create_chat_prompter(reference.tokenizer, layout.format, str(template), reference.placeholders)

    requests = {
        name: request for name, request in build_corpus().items() if detect_modality(request) in reference.modalities
    }
    cases = []
    with track_progress(f"Recording {len(requests)} cases") as report_progress:
        for name, request in requests.items():
            probabilities = {
                question_id: reference.compute_probabilities(prompt, request.get("media", []), label_token_ids)
                for question_id, (prompt, label_token_ids) in prompter(request).items()
            }
            cases.append(RecordedCase(name=name, request=request, probabilities=probabilities))
            report_progress(len(cases) / len(requests))
    return ReferenceRecord(model=Path(source).absolute().name, computed_by=COMPUTED_BY, cases=cases)


@click.command(help=__doc__)
@click.argument("source")
@click.option(
    "--out", "output_path", required=True, type=click.Path(dir_okay=False, path_type=Path), help="The record to write."
)
@click.option("--revision", help="Branch, tag or commit on the hub.")
def main(source: str, output_path: Path, revision: str | None) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("jev_gguf").setLevel(logging.INFO)
    if output_path.exists():
        raise click.ClickException(f"{output_path} already exists; delete it or choose another --out")
    staging_path = output_path.with_name(f"{output_path.name}.part")
    try:
        # Open the file first, so that an invalid path fails before hours of computation.
        with staging_path.open("w", encoding="utf-8") as file:
            file.write(record_answers(source, Settings(revision=revision)).dumps())
        commit_file(staging_path, output_path)
    except (JevError, OSError) as error:
        raise click.ClickException(str(error)) from error
    finally:
        if staging_path.exists():
            staging_path.unlink()
    click.echo(output_path)


if __name__ == "__main__":
    main()
