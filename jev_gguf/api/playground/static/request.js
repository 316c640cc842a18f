// Validates the form, builds a request from it, and sends the request.
import { $ } from "./dom.js";
import { FormError, toFormError } from "./errors.js";
import { debiasChoice } from "./history.js";
import { buildMediaFields, checkReadable, validateFileSizes } from "./media.js";
import { getQuestionElementsById, readQuestions, validateQuestions } from "./questions.js";
import { getAuthHeaders, limits } from "./server.js";
import { serializeValue, Verbatim } from "./snippets.js";

const getServerDebias = () => limits?.debias ?? 1;

/** Renders the #debias checkbox, which follows the server's --debias until the user overrides it. */
export function showDebias() {
  $("#debias").checked = debiasChoice ?? getServerDebias() !== 1;
  $("#orders").textContent = `Average over ${getServerDebias() > 1 ? `up to ${getServerDebias()} ` : ""}option orders`;
}

function buildEndpointUrl() {
  const isOverridden = $("#debias").checked !== (getServerDebias() !== 1);
  const query = isOverridden ? `?debias=${$("#debias").checked ? "full" : 1}` : "";
  return new URL(`v1/systemone${query}`, location.href).href;
}

function validateState() {
  try {
    if ($("#is-json").checked) JSON.parse($("#state").value);
    return [];
  } catch (error) {
    return [new FormError(`The state is not JSON (${error.message}). Fix it, or uncheck "Send as JSON".`, $("#state"))];
  }
}

export const validateForm = () => [
  ...validateState(),
  ...validateFileSizes(limits?.max_body_bytes),
  ...validateQuestions(),
];

/** Builds a request from a valid form. Each file is a multipart part, named by its field path, such as "images.0". */
export function readRequest() {
  const state = $("#is-json").checked ? new Verbatim($("#state").value.trim()) : $("#state").value;
  const questions = readQuestions();
  const files = new Map();
  const media = buildMediaFields((file, param, row) => {
    files.set(param, { file, name: file.name, row });
    return { part: param };
  });
  const json = serializeValue({ state, ...media, questions });
  const hasInput = files.size > 0 || $("#state").value.trim() !== "";
  return {
    url: buildEndpointUrl(),
    state,
    questions,
    json,
    files,
    hasInput,
    questionElements: getQuestionElementsById(),
  };
}

export function isOutdated(sentRequest) {
  if (validateForm().length) return true;
  const currentRequest = readRequest();
  const sameFiles = [...currentRequest.files].every(([param, { file }]) => file === sentRequest.files.get(param)?.file);
  return currentRequest.url !== sentRequest.url || currentRequest.json !== sentRequest.json || !sameFiles;
}

/** Returns the response body, or throws a FormError. */
export async function sendRequest(request, signal) {
  const url = new URL(request.url);
  url.searchParams.set("debug", "1");
  // Behind a proxy that rewrites Host, this header proves that the request is not a cross-origin form submission.
  const headers = { ...getAuthHeaders(), "X-Requested-With": "playground" };
  const body = new FormData();
  body.append("request", request.json);
  for (const [param, { file, row }] of request.files) {
    await checkReadable(file, row);
    body.append(param, file, param);
  }
  const response = await fetch(url, { method: "POST", headers, body, signal }).catch(() => {
    throw new FormError("The server cannot be reached. Check that it is running, and try again.", $("#answers"));
  });
  const responseBody = await response.json().catch(() => null);
  if (response.ok && responseBody?.answers) return responseBody;
  throw toFormError(response.status, responseBody?.error, request);
}
