// Formats a request as JSON, as a curl command and as a Python program.
import { buildMediaFields } from "./media.js";

/** Text that is serialized unchanged. A JSON state is not parsed, because parsing would round large integers. */
export class Verbatim {
  constructor(text) {
    this.text = text;
  }
}

export function serializeValue(value, indent = "", indentStep = "  ", nullLiteral = "null") {
  if (value instanceof Verbatim) return value.text;
  if (value === null) return nullLiteral;
  if (typeof value !== "object") return JSON.stringify(value);
  const serializeItem = (item) => serializeValue(item, indent + indentStep, indentStep, nullLiteral);
  const entries = value instanceof Map ? [...value] : Object.entries(value);
  const [open, close] = Array.isArray(value) ? "[]" : "{}";
  const items = entries.map(([key, item]) => (open === "[" ? "" : `${JSON.stringify(key)}: `) + serializeItem(item));
  const line = items.join(", ");
  if (line.length < 60 && !line.includes("\n")) return open + line + close;
  return `${open}\n${items.map((item) => indent + indentStep + item).join(",\n")}\n${indent}${close}`;
}

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Lists a snippet's prerequisites as comments. They contain no quotes or file names: zsh executes pasted comments. */
function listPrerequisites(hasFiles, needsKey) {
  const lines = [];
  if (hasFiles) lines.push("# Needs the attached files in this directory. Click a name in the form to save that file.");
  if (needsKey) lines.push("# Needs the API key: export JEV_API_KEY=...");
  return lines;
}

export function formatCurl({ url, state, questions }, needsKey) {
  const uploads = [];
  const media = buildMediaFields((file) => {
    const part = `file${uploads.length + 1}`;
    uploads.push(`-F ${quoteForShell(`${part}=@"./${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
    return { part };
  });
  const body = serializeValue({ state, ...media, questions });
  const command = [
    `curl ${quoteForShell(url)}`,
    ...(needsKey ? ['-H "Authorization: Bearer $JEV_API_KEY"'] : []),
    ...(uploads.length
      ? [...uploads, `--form-string ${quoteForShell(`request=${body}`)}`]
      : ["-H 'Content-Type: application/json'", `-d ${quoteForShell(body)}`]),
  ].join(" \\\n  ");
  return [...listPrerequisites(uploads.length > 0, needsKey), command].join("\n");
}

export function formatPython({ url, state, questions }, needsKey) {
  const imports = new Set(needsKey ? ["import os"] : []);
  if (state instanceof Verbatim) {
    imports.add("import json");
    state = new Verbatim(`json.loads(${JSON.stringify(state.text)})`);
  }
  const media = buildMediaFields((file) => {
    imports.add("from base64 import b64encode").add("from pathlib import Path");
    return new Verbatim(`b64encode(Path(${JSON.stringify(file.name)}).read_bytes()).decode()`);
  });
  return [
    "# Needs httpx2: pip install httpx2",
    ...listPrerequisites(Object.keys(media).length > 0, needsKey),
    ...imports,
    "import httpx2",
    "",
    `request = ${serializeValue({ state, ...media, questions }, "", "    ", "None")}`,
    ...(needsKey ? ['headers = {"Authorization": "Bearer " + os.environ["JEV_API_KEY"]}'] : []),
    `response = httpx2.post(${JSON.stringify(url)}, json=request${needsKey ? ", headers=headers" : ""}, timeout=600)`,
    "print(response.text)",
  ].join("\n");
}
