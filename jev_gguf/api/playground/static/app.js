// Entry point: binds the form's events to the server.
import { clearAnswers, showAnswers } from "./answers.js";
import { $, createElement, reportEdit, setText } from "./dom.js";
import { clearErrors, FileError, FormError, showErrors } from "./errors.js";
import { EXAMPLES } from "./examples.js";
import { loadExample, recordEdit, recordRemoval, restoreSession, undoExample, undoRemoval } from "./history.js";
import { ACCEPTED_FILE_TYPES, attachFile } from "./media.js";
import { addQuestion } from "./questions.js";
import { isOutdated, readRequest, sendRequest, showDebias, validateForm } from "./request.js";
import { needsKey, pollServer } from "./server.js";
import { formatCurl, formatPython } from "./snippets.js";

const ANSWERS_PLACEHOLDER = $("#answers").textContent;
let abortController = null; // set while a request is in flight
let lastResult = null; // the request and response whose answers are displayed
let hasFailed = false;
let elapsedTimerId;

async function submitDecision() {
  abortController?.abort();
  const { signal } = (abortController = new AbortController());
  clearErrors();
  startElapsedTimer();
  renderStatus();
  // The server may have restarted with different settings, or the API key may have changed.
  if (!validateForm().length) await pollServer();
  if (signal.aborted) return;
  if (validateForm().length) return showFailure(validateForm());
  const [request, startTime] = [readRequest(), performance.now()];
  try {
    const response = await sendRequest(request, signal);
    signal.throwIfAborted();
    showAnswers(request, response, performance.now() - startTime);
    [abortController, lastResult, hasFailed] = [null, { request, response }, false];
    renderStatus();
    // Do not scroll if the user has edited the form since submitting it.
    if (!isOutdated(request)) $("#results").scrollIntoView({ block: "nearest" });
  } catch (error) {
    if (signal.aborted) return;
    const message = isOutdated(request) ? `Before your last edit: ${error.message}` : error.message;
    showFailure([error.target && !isOutdated(request) ? error : new FormError(message, $("#answers"))]);
  }
}

function startElapsedTimer() {
  const startTime = performance.now();
  const updateElapsed = () => {
    if (!abortController) clearInterval(elapsedTimerId);
    setText("#elapsed", `${Math.floor((performance.now() - startTime) / 1000)} s`);
  };
  clearInterval(elapsedTimerId);
  elapsedTimerId = setInterval(updateElapsed, 250);
  updateElapsed();
}

function showFailure(errors) {
  [abortController, lastResult, hasFailed] = [null, null, true];
  clearAnswers(errors[0].target === $("#answers") ? "" : "No answer: see the message in red.");
  showErrors(errors);
  renderStatus();
}

/** Clears the answers and errors, and aborts the in-flight request, which also cancels inference on the server. */
function resetResults(message = ANSWERS_PLACEHOLDER) {
  abortController?.abort();
  [abortController, lastResult, hasFailed] = [null, null, false];
  clearErrors();
  clearAnswers(message);
  renderStatus();
}

function renderStatus() {
  const outdated = Boolean(lastResult) && !abortController && isOutdated(lastResult.request);
  const result = hasFailed ? "Failed" : outdated ? "Outdated: the form has changed" : lastResult ? "Done" : "";
  setText("#status", abortController ? "Deciding…" : result);
  setText("#decide", abortController ? "Deciding…" : "Decide");
  $("#decide").classList.toggle("busy", Boolean(abortController));
  $("#cancel").hidden = $("#elapsed").hidden = !abortController;
  $("#results").ariaBusy = String(Boolean(abortController));
  $("#results").classList.toggle("stale", outdated);
  showCode();
}

/** Clears the errors that an edit has fixed. Most server errors cannot be rechecked here, so any edit clears them. */
function clearResolvedErrors() {
  const formErrors = validateForm();
  const isUnresolved = (error) => error instanceof FileError || formErrors.some((formError) => formError.equals(error));
  if (!clearErrors(isUnresolved) && hasFailed && !abortController) resetResults();
}

function showCode() {
  const view = $("#views :checked").value;
  const [formError] = validateForm();
  let code = "";
  if (view === "response") code = lastResult ? JSON.stringify(lastResult.response, null, 2) : "";
  else if (!formError) code = { curl: formatCurl, python: formatPython }[view](readRequest(), needsKey());
  const text = code || (view === "response" ? "No response yet." : `The form is not ready. ${formError.message}`);
  if (text === $("#code").textContent) return;
  $("#code").textContent = text;
  $("#copy").textContent = "Copy";
  $("#copy").disabled = !code;
}

async function copyCode() {
  try {
    await navigator.clipboard.writeText($("#code").textContent);
    $("#copy").textContent = "Copied";
  } catch {
    // The Clipboard API is unavailable over plain HTTP, except on localhost.
    getSelection().selectAllChildren($("#code"));
    $("#copy").textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
}

function addFiles(files) {
  [...files].forEach(attachFile);
  reportEdit();
}

function handleFileTransfer(event, transfer) {
  document.body.classList.remove("dragging");
  if (!transfer.files.length) return;
  event.preventDefault();
  addFiles(transfer.files);
}

$("#request").addEventListener("submit", (event) => {
  event.preventDefault();
  submitDecision();
});
await restoreSession(EXAMPLES[0]);

$("#request").addEventListener("input", recordEdit);
document.addEventListener("removal", recordRemoval);
$("#add-question").addEventListener("click", () => {
  $(".instructions", addQuestion()).focus();
  reportEdit();
});
$("#undo").addEventListener("click", () => {
  if (undoRemoval()) return;
  undoExample();
  resetResults();
  $("#state").focus();
});
$("#cancel").addEventListener("click", () => {
  resetResults("Canceled.");
  $("#decide").focus();
});
$("#attach").addEventListener("click", () => $("#files").click());
$("#files").accept = ACCEPTED_FILE_TYPES;
$("#files").addEventListener("change", ({ target }) => {
  addFiles(target.files);
  target.value = "";
});
$("#key").addEventListener("change", pollServer);
$("#copy").addEventListener("click", copyCode);
document.addEventListener("input", ({ target }) => {
  if (!target.closest("#views")) clearResolvedErrors();
  renderStatus();
});
document.addEventListener("server", () => {
  showDebias();
  renderStatus();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey || event.target === $("#key"))) return;
  event.preventDefault();
  submitDecision();
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dragging");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
document.addEventListener("drop", (event) => handleFileTransfer(event, event.dataTransfer));
document.addEventListener("paste", (event) => {
  // Office applications put both the text and an image of it on the clipboard.
  if (!event.clipboardData.types.includes("text/plain")) handleFileTransfer(event, event.clipboardData);
});

for (const example of EXAMPLES) {
  const onclick = () => {
    loadExample(example);
    resetResults();
  };
  $("#examples").append(createElement("button", { type: "button", onclick }, example.title));
}
showDebias();
showCode();
pollServer();
