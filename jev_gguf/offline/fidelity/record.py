"""A reference record: requests, including their media, with the probabilities that a reference model computed."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from jev_gguf.common.versioned_json import check_version, read_json, validate_content
from jev_gguf.errors import ModelError, RequestError
from jev_gguf.schema import systemone
from jev_gguf.schema.request import ImageInput

VERSION = 1
_HINT = "create one with `python -m convert.record`"

# Question id -> probability per option, in option order (yes before no), at temperature 1 and without debiasing.
Probabilities = dict[str, list[Annotated[float, Field(ge=0, le=1)]]]


def detect_modality(request: dict[str, Any]) -> str:
    media = systemone.parse_request(request).request.media
    return "text" if not media else "image" if all(isinstance(item, ImageInput) for item in media) else "video"


class RecordedCase(BaseModel):
    name: str
    request: dict[str, Any]
    probabilities: Probabilities

    @model_validator(mode="after")
    def _validate_probabilities(self) -> Self:
        try:
            questions = systemone.parse_request(self.request).request.questions
        except RequestError as error:
            raise ValueError(str(error)) from error
        option_counts = {question.id: len(question.names) for question in questions}
        if option_counts != {key: len(values) for key, values in self.probabilities.items()}:
            raise ValueError("requires one probability for each option of each question")
        if not all(math.isclose(sum(values), 1, abs_tol=1e-3) for values in self.probabilities.values()):
            raise ValueError("has probabilities that do not sum to 1")
        return self


class ReferenceRecord(BaseModel):
    model: str
    computed_by: str  # the software that ran the reference model, such as "llama.cpp"
    cases: Annotated[list[RecordedCase], Field(min_length=1)]

    @classmethod
    def load(cls, path: Path) -> Self:
        content = read_json(path, _HINT)
        if not isinstance(content, dict) or "version" not in content:
            raise ModelError(f"{path} is not a record of reference answers; {_HINT}")
        check_version(path, content["version"], VERSION)
        record = validate_content(cls, content, path, _HINT)
        if len({case.name for case in record.cases}) < len(record.cases):
            raise ModelError(f"{path} has two cases with the same name; rename one")
        return record

    def dumps(self) -> str:
        """Serialize as JSON with one case per line, which keeps diffs readable."""
        header_json = json.dumps({"version": VERSION, "model": self.model, "computed_by": self.computed_by})
        cases = ",\n".join(json.dumps(case.model_dump()) for case in self.cases)
        return f'{header_json[:-1]}, "cases": [\n{cases}\n]}}\n'
