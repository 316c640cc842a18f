// The form's contents and undo history: the current form, and the edited forms that were replaced by an example.
import { $, reportEdit, setText } from "./dom.js";
import { getAttachedFiles, setFiles } from "./media.js";
import { getRawQuestions, setQuestions } from "./questions.js";
import { loadForms, saveForms } from "./storage.js";

let replacedForms = []; // a stack, newest last
let undoCallbacks = []; // a stack of functions that each undo one removal from the current form
let edited = false; // false while the form is an unmodified example
export let debiasChoice = null; // the #debias checkbox; null until the user overrides the server's --debias

function readForm() {
  const [state, isJson] = [$("#state").value, $("#is-json").checked];
  return { state, isJson, questions: getRawQuestions(), files: getAttachedFiles(), edited, debiasChoice };
}

function fillForm(form) {
  $("#state").value = form.state;
  $("#is-json").checked = Boolean(form.isJson);
  setQuestions(form.questions);
  setFiles(form.files);
  edited = Boolean(form.edited);
  undoCallbacks = [];
  persistForms();
}

function persistForms() {
  $("#undo").hidden = !undoCallbacks.length && !replacedForms.length;
  setText("#undo", undoCallbacks.length ? "Undo removal" : "Undo example");
  const isSaved = saveForms([...replacedForms, readForm()]);
  showStorageWarning(!isSaved && edited ? "This browser cannot save your work, so a reload would lose it." : "");
}

function showStorageWarning(message) {
  setText("#storage-warning", message);
  $("#storage-warning").hidden = !message;
}

export function recordEdit({ target }) {
  if (target === $("#debias")) debiasChoice = target.checked;
  else edited = true;
  persistForms();
}

export function recordRemoval({ detail: undo }) {
  undoCallbacks.push(undo);
}

/** Undoes the last removal. Returns false if there is none. */
export function undoRemoval() {
  if (!undoCallbacks.length) return false;
  undoCallbacks.pop()();
  reportEdit();
  return true;
}

export function loadExample(example) {
  if (edited) replacedForms.push(readForm());
  fillForm({ ...example, files: example.drawImage ? [example.drawImage()] : [] });
}

/** Restores the last replaced form. An edited current form goes to the bottom of the stack, so it is not lost. */
export function undoExample() {
  if (edited) replacedForms.unshift(readForm());
  fillForm(replacedForms.pop());
}

/** Restores the tab's saved forms, or loads `example` if there are none. */
export async function restoreSession(example) {
  const { forms, lostFileNames } = await loadForms();
  if (!forms.length) return loadExample(example);
  const form = forms.pop();
  [replacedForms, debiasChoice] = [forms, form.debiasChoice];
  fillForm(form);
  if (lostFileNames.length) {
    showStorageWarning(
      `This browser did not save ${lostFileNames.join(", ")}. Attach ${lostFileNames.length > 1 ? "them" : "it"} again.`,
    );
  }
}
