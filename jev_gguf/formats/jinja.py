"""The sandboxed Jinja environment for templates from model files and format files, which are untrusted."""

import json
import re
from datetime import date
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jev_gguf.errors import ModelError
from jev_gguf.schema import markers

# `strftime_now` formats this fixed date. Otherwise prompts, and so answers and fingerprints, would change daily.
_FIXED_DATE = date(2026, 12, 1)
# transformers uses the {% generation %} tag to delimit assistant text for training.
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation(\s*-?%\})")


def _to_json(value: Any, indent: Any = None, separators: Any = None, sort_keys: bool = False, **_: Any) -> str:
    """Serialize as transformers and llama.cpp do. Jinja's built-in `tojson` sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)


def finalize_output(value: Any) -> Any:
    """Return a dict or a list as its `repr`, with the in-band markers (lone surrogates) in its strings unescaped."""
    return markers.unescape_markers(repr(value)) if isinstance(value, dict | list) else value


def _format_fixed_date(format: str) -> str:
    return _FIXED_DATE.strftime(format)


def _raise_template_error(message: str) -> NoReturn:
    raise TemplateError(message)


_environment = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], finalize=finalize_output
)
_environment.filters["tojson"] = _to_json
_environment.globals.update(raise_exception=_raise_template_error, strftime_now=_format_fixed_date)


def compile_template(source: str, origin: str) -> Template:
    source = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
    try:
        return _environment.from_string(source)
    except TemplateError as error:
        raise ModelError(f"the template of {origin} is not valid Jinja: {error}") from error


def find_variables(source: str) -> set[str]:
    return meta.find_undeclared_variables(_environment.parse(source))


def render_template(template: Template, **values: Any) -> str:
    """Render `template`, converting any exception that it raises to TemplateError."""
    try:
        return template.render(values)
    except TemplateError:
        raise
    except Exception as error:
        raise TemplateError(f"{type(error).__name__}: {error}") from error
