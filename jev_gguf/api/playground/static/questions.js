// The question editor. Its state is stored only in the DOM.
import { $, cloneTemplate, reportEdit, reportRemoval } from "./dom.js";
import { FormError } from "./errors.js";

const getQuestionElements = () => [...$("#questions").children];
const getOptionRows = (questionElement) => [...questionElement.querySelectorAll(".options > li")];
const getTrimmedValue = (selector, root) => $(selector, root).value.trim();

/** Returns the raw field values, including invalid ones and hidden options, in the format of `setQuestions`. */
export function getRawQuestions() {
  return getQuestionElements().map((questionElement) => ({
    id: $(".id", questionElement).value,
    type: $(".type", questionElement).value,
    instructions: $(".instructions", questionElement).value,
    options: getOptionRows(questionElement).map((row) => [$(".name", row).value, $(".description", row).value]),
  }));
}

export function setQuestions(questions) {
  $("#questions").replaceChildren();
  questions.forEach(addQuestion);
}

export function addQuestion({ id = generateQuestionId(), type = "noul", instructions = "", options = [] } = {}) {
  const questionElement = cloneTemplate("#question");
  $(".id", questionElement).value = id;
  $(".type", questionElement).value = type;
  $(".instructions", questionElement).value = instructions;
  $(".type", questionElement).addEventListener("input", () => renderQuestionType(questionElement));
  $(".remove", questionElement).addEventListener("click", () => removeElement(questionElement, $("#add-question")));
  $(".add-option", questionElement).addEventListener("click", () => {
    const row = addOption(questionElement);
    renderQuestionType(questionElement);
    $(".name", row).focus();
    reportEdit();
  });
  for (const option of options) addOption(questionElement, ...[option].flat());
  renderQuestionType(questionElement);
  $("#questions").append(questionElement);
  return questionElement;
}

function addOption(questionElement, name = "", description = "") {
  const row = cloneTemplate("#option");
  $(".name", row).value = name;
  $(".description", row).value = description;
  $(".remove", row).addEventListener("click", () => removeElement(row, $(".add-option", questionElement)));
  $(".options", questionElement).append(row);
  return row;
}

function renderQuestionType(questionElement) {
  const type = (questionElement.dataset.type = $(".type", questionElement).value);
  while (getOptionRows(questionElement).length < 2) addOption(questionElement);
  const noun = type === "score" ? "Level" : "Option";
  $(".add-option", questionElement).textContent = `+ Add ${noun.toLowerCase()}`;
  for (const name of questionElement.querySelectorAll(".name")) {
    name.ariaLabel = noun;
    name.placeholder = type === "score" ? "Level, lowest first" : noun;
  }
}

function removeElement(node, focusNext) {
  const list = node.parentNode;
  const index = [...list.children].indexOf(node);
  node.remove();
  focusNext.focus();
  reportRemoval(() => {
    list.insertBefore(node, list.children[index]);
    renderQuestionType(node.closest(".question"));
    $("input", node).focus();
  });
}

function generateQuestionId() {
  const usedIds = new Set(getQuestionElements().map((questionElement) => $(".id", questionElement).value));
  let number = usedIds.size + 1;
  while (usedIds.has(`q${number}`)) number++;
  return `q${number}`;
}

/** Returns the option rows to send, which excludes blank rows and fields that the question type hides. */
function getFilledRows(questionElement) {
  const { type } = questionElement.dataset;
  if (type === "noul") return [];
  return getOptionRows(questionElement).filter(
    (row) => getTrimmedValue(".name", row) || (type === "choice" && getTrimmedValue(".description", row)),
  );
}

export function validateQuestions() {
  if (!getQuestionElements().length) return [new FormError("Add a question.", $("#questions-box"))];
  const errors = validateNames(
    getQuestionElements(),
    ".id",
    "Give this question an id.",
    "Another question has this id.",
  );
  for (const questionElement of getQuestionElements()) {
    const { type } = questionElement.dataset;
    if (!getTrimmedValue(".instructions", questionElement)) {
      errors.push(new FormError("Write the question.", $(".instructions", questionElement)));
    }
    if (type === "noul") continue;
    const noun = type === "score" ? "level" : "option";
    errors.push(
      ...validateNames(getFilledRows(questionElement), ".name", `Name this ${noun}.`, `Another ${noun} has this name.`),
    );
    if (getFilledRows(questionElement).length < 2) {
      errors.push(new FormError(`Give at least two ${noun}s.`, questionElement));
    }
  }
  return errors;
}

function validateNames(items, selector, blankMessage, duplicateMessage) {
  const names = items.map((item) => getTrimmedValue(selector, item));
  return items.flatMap((item, i) =>
    names[i] && names.indexOf(names[i]) === i
      ? []
      : new FormError(names[i] ? duplicateMessage : blankMessage, $(selector, item)),
  );
}

export const getQuestionElementsById = () =>
  new Map(getQuestionElements().map((questionElement) => [getTrimmedValue(".id", questionElement), questionElement]));

/** Returns the request's `questions`. Uses Maps, because an object would sort keys such as "2" and "1" numerically. */
export function readQuestions() {
  const questions = new Map();
  for (const [id, questionElement] of getQuestionElementsById()) {
    const question = { type: questionElement.dataset.type, instructions: $(".instructions", questionElement).value };
    const options = getFilledRows(questionElement).map((row) => [
      getTrimmedValue(".name", row),
      getTrimmedValue(".description", row) || null,
    ]);
    if (question.type === "choice") question.criteria = new Map(options);
    if (question.type === "score") question.criteria = options.map(([name]) => name);
    questions.set(id, question);
  }
  return questions;
}
