"""Loads a user-written JSON or YAML file: a questions file or a prompt format file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from jev_gguf.common.strict_json import parse_json
from jev_gguf.common.text_file import TextFile
from jev_gguf.errors import JevError


def load_json_or_yaml(path: Path, *, verbatim: bool = False) -> Any:
    """Parse `path` as JSON, or else as YAML with its standard scalar types. A syntax error is a one-line JevError.

    With `verbatim`, for files whose keys and values are prompt text, YAML scalars remain strings and a duplicate key
    is an error. The file is then decoded by `TextFile`, and it is parsed as JSON only if its suffix is .json.
    """
    content = "".join(TextFile(path).iter_lines()) if verbatim else path.read_bytes()
    try:
        if isinstance(content, str):
            is_json = path.suffix.lower() == ".json" and content.strip()
            return parse_json(content) if is_json else _parse_verbatim_yaml(content)
        with suppress(ValueError):
            return json.loads(content)  # JSON first, because YAML rejects the tab indentation that JSON allows
        return yaml.safe_load(content)
    except json.JSONDecodeError as error:
        raise JevError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}, column {error.colno}); "
            "JSON does not allow comments, single quotes or trailing commas"
        ) from error
    except yaml.MarkedYAMLError as error:
        location = f"{path}, line {error.problem_mark.line + 1}" if error.problem_mark else path
        summary = "not valid YAML" if verbatim else "neither JSON nor YAML"
        has_no_break_space = isinstance(content, str) and "\xa0" in content
        hint = "replace the no-break spaces with ASCII spaces" if has_no_break_space else "indent with spaces"
        raise JevError(f"{location}: {summary} ({error.problem}); {hint}, and quote text that contains ': '") from error
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise JevError(f"{path}: {str(error).splitlines()[0]}") from error


def _parse_verbatim_yaml(text: str) -> Any:
    documents = [_convert_node(node) for node in yaml.compose_all(text, yaml.SafeLoader)]
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ValueError("the file contains several YAML documents; remove the '---' lines between them")
    return documents[0] if documents else None


def _convert_node(node: yaml.Node) -> Any:
    """Convert `node` to Python values, keeping non-null scalars as strings.

    YAML's implicit typing would convert `no`, `010` and `1:30` to False, 8 and 90.
    """
    if isinstance(node, yaml.SequenceNode):
        return [
            item.value if isinstance(item, yaml.ScalarNode) and item.value else _convert_node(item)
            for item in node.value
        ]
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    merged_items: dict[str, Any] = {}
    explicit_items: dict[str, Any] = {}
    for key, value in node.value:
        line_number = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"the key on line {line_number} is not a string; quote it")
        if key.tag.endswith(":merge"):
            for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode):
                    raise ValueError(f"'<<' on line {line_number} requires a mapping")
                merged_items |= {name: item for name, item in _convert_node(source).items() if name not in merged_items}
        elif key.value in explicit_items:
            raise ValueError(f"the key {key.value!r} on line {line_number} appears twice; rename or remove one")
        else:
            explicit_items[key.value] = _convert_node(value)
    return merged_items | explicit_items
