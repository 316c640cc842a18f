// Displays validation and server errors next to the form element that caused them.
import { $, createElement } from "./dom.js";

const alertsByError = new Map(); // displayed error -> its alert element

/** An error shown at `target`: after it (or its `.line` ancestor) if it is an input field, and otherwise inside it. */
export class FormError extends Error {
  constructor(message, target) {
    super(message);
    this.target = target;
  }

  equals(otherError) {
    return this.target === otherError.target && this.message === otherError.message;
  }
}

/** An error that only removing the file resolves. */
export class FileError extends FormError {}

export function showErrors(errors) {
  for (const formError of errors) {
    const alertElement = createElement("p", { className: "error" }, formError.message);
    alertElement.setAttribute("role", "alert");
    if (formError.target.matches("input, textarea")) {
      formError.target.ariaInvalid = "true";
      (formError.target.closest(".line") ?? formError.target).after(alertElement);
    } else {
      formError.target.append(alertElement);
    }
    alertsByError.set(formError, alertElement);
  }
  const [firstError] = errors;
  firstError.target.focus();
  for (const node of [firstError.target, alertsByError.get(firstError)]) node.scrollIntoView({ block: "nearest" });
}

/** Removes each displayed error for which `shouldKeep` is false, and returns the number that remain. */
export function clearErrors(shouldKeep = () => false) {
  for (const [formError, alertElement] of alertsByError) {
    if (alertElement.isConnected && shouldKeep(formError)) continue;
    alertElement.remove();
    formError.target.ariaInvalid = null;
    alertsByError.delete(formError);
  }
  return alertsByError.size;
}

/** Converts an error response to a FormError. `request` has `files` by param, and `questionElements` by question id. */
export function toFormError(status, error, request) {
  if (status === 401) {
    const apiKey = $("#key").value.trim();
    return new FormError(apiKey ? "The server does not accept this key." : "Enter this server's API key.", $("#key"));
  }
  if (!error?.message) return new FormError(`The server returned HTTP ${status}.`, $("#answers"));
  if (!error.param && error.code === "unsupported_media") {
    return new FormError("This model reads text only. Remove the files, or serve a vision model.", $("#media-box"));
  }
  if (!error.param) return new FormError(`${error.message[0].toUpperCase()}${error.message.slice(1)}.`, $("#answers"));
  // A server message has the format "param: reason". `param` is replaced with the label that the form uses for it.
  const { param } = error;
  const formatMessage = (label) => `${label}: ${error.message.replace(`${param}: `, "")}.`;

  const file = request.files.get(param.split(".", 2).join("."));
  if (file) {
    const ErrorClass = error.code === "invalid_media" ? FileError : FormError;
    return new ErrorClass(formatMessage(file.name), file.row);
  }
  // Ids may contain dots, so use the longest match.
  const matchingIds = [...request.questionElements.keys()].filter((id) => `${param}.`.startsWith(`questions.${id}.`));
  if (matchingIds.length) {
    const questionId = matchingIds.sort().at(-1);
    return new FormError(formatMessage(`Question ${questionId}`), request.questionElements.get(questionId));
  }
  if (/^questions\b/.test(param)) return new FormError(formatMessage("Questions"), $("#questions-box"));
  if (/^state\b/.test(param)) return new FormError(formatMessage("State"), $("#state"));
  return new FormError(formatMessage(param), $("#answers"));
}
