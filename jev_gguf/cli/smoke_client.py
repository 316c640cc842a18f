"""HTTP smoke tests for a running server: it answers each request type, and its model passed the readout check.

In the readout check, a general-purpose model must answer easy built-in questions. /v1/limits reports the result.
"""

import base64
import io
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import httpx2
from PIL import Image

from jev_gguf.common.auth import build_auth_headers
from jev_gguf.models.readout_check_cache import format_failure_message

_QUESTIONS = {
    "noul": {"type": "noul", "instructions": "Does the customer want money back?"},
    "choice": {"type": "choice", "instructions": "What is it about?", "criteria": {"billing": None, "login": None}},
    "score": {"type": "score", "instructions": "How urgent is it?", "criteria": ["can wait", "today", "now"]},
    "color": {"type": "choice", "instructions": "Which colour is it?", "criteria": {"red": None, "blue": None}},
}


class CheckResult(NamedTuple):
    status: str  # ok, FAIL or skip
    name: str
    seconds: float
    detail: str


class _CheckError(Exception):
    pass


class _UnsupportedQuestionError(Exception):
    pass


def run_checks(url: str, api_key: str | None, timeout_s: float) -> Iterator[CheckResult]:
    headers = build_auth_headers(api_key)
    base_url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    with httpx2.Client(headers=headers, timeout=timeout_s) as client:
        limits: dict[str, Any] = {}

        def send_request(path: str, body: object = None, expected_status: int = 200) -> Any:
            response = client.request("GET" if body is None else "POST", base_url + path, json=body)
            if '"unsupported_question"' in response.text:
                raise _UnsupportedQuestionError
            if response.status_code != expected_status:
                raise _CheckError(
                    f"{path} returned HTTP {response.status_code}, not {expected_status}: {response.text[:160]!r}"
                )
            return response.json()

        def check_health() -> str:
            send_request("/health")
            limits.update(send_request("/v1/limits"))
            return f"{limits['model']}, up to {limits['max_input_tokens']} tokens"

        def check_readout() -> str:
            if not limits["passed_check"]:
                raise _CheckError(format_failure_message(limits["model"]))
            return f"passed the readout check with {limits['readout']}"

        def check_question(name: str, **fields: Any) -> str:
            # Use a unique state, so that the timing is not that of a cache hit.
            state = f"Ticket {os.urandom(3).hex()}: I was charged twice, please refund me today."
            body = send_request("/v1/systemone", {"state": state, "questions": {"q": _QUESTIONS[name]}, **fields})
            return f"{_summarize_answer(body['answers']['q'])}, {body['usage']['input_tokens']} tokens"

        def check_rerank() -> str:
            documents = [f"Parcel {os.urandom(3).hex()} leaves at noon.", "Refunds reach your card within five days."]
            response_body = send_request("/v1/rerank", {"query": "How do I get my money back?", "documents": documents})
            return ", ".join(
                f"document {result['index']} = {result['relevance_score']:.6f}" for result in response_body["results"]
            )

        def check_invalid_request() -> str:
            response_body = send_request("/v1/systemone", {"state": "", "questions": {"q": {"type": "choice"}}}, 422)
            return str(response_body["error"]["message"])

        health_result = _run_check("health", check_health)
        yield health_result
        if health_result.status != "ok":
            return
        if limits.get("reranker"):
            yield _run_check("rerank", check_rerank)
            return
        if limits.get("passed_check") is not None:
            yield _run_check("readout", check_readout)
        for name in ("noul", "choice", "score"):
            yield _run_check(name, partial(check_question, name))
        media: dict[str, Any] = {
            "image": {"images": [_make_red_image_url()]},
            "video": {"videos": [{"frames": [_make_red_image_url(), _make_red_image_url()], "fps": 2}]},
        }
        for name, fields in media.items():
            if limits.get("vision"):
                yield _run_check(name, partial(check_question, "color", state="", **fields))
            else:
                yield CheckResult("skip", name, 0, "the model reads text only")
        yield _run_check("refusal", check_invalid_request)


def _run_check(name: str, check: Callable[[], str]) -> CheckResult:
    start_time = time.perf_counter()
    try:
        status, detail = "ok", check()
    except _UnsupportedQuestionError:
        status, detail = "skip", "the model was not trained on this type of question"
    except (_CheckError, httpx2.HTTPError, httpx2.InvalidURL) as error:
        status, detail = "FAIL", str(error) or type(error).__name__
    except (KeyError, TypeError, ValueError) as error:
        status, detail = "FAIL", f"the response has an unexpected shape ({error!r})"
    return CheckResult(status, name, time.perf_counter() - start_time, detail)


def _summarize_answer(answer: dict[str, Any]) -> str:
    answer_type = answer["type"]
    if answer_type == "noul":
        probabilities = [answer["noul"], 1 - answer["noul"]]
    else:
        probabilities = list(answer["probabilities"].values())
    if not all(0 <= probability <= 1 for probability in probabilities) or abs(sum(probabilities) - 1) > 1e-5:
        raise _CheckError(f"probabilities must be in [0, 1] and sum to 1, not {probabilities}")
    return f"{answer_type} = {answer[answer_type]}"


def _make_red_image_url() -> str:
    """Return a red PNG as a data URL. The shade is random, to avoid a hit in the image embedding cache."""
    file = io.BytesIO()
    Image.new("RGB", (128, 128), (255, *(byte // 8 for byte in os.urandom(2)))).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
