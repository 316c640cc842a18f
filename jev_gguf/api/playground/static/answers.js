// Renders the probability bars and the request's metrics.
import { $, createElement } from "./dom.js";

const EMPTY_STATE_WARNING = "The state is empty and no file is attached, so the model saw only the questions.";

export function showAnswers({ questions, files, hasInput }, response, elapsedMs) {
  const articles = [...questions].map(([id, question]) => renderAnswer(question, response.answers[id]));
  const notes = [
    ...(hasInput ? [] : [EMPTY_STATE_WARNING]),
    ...(response.x_media ?? []).map((media) => `Read from ${files.get(media.param).name}: ${describeMedia(media)}.`),
    ...(response.x_warnings ?? []),
  ].map((text) => createElement("p", { className: "note answer-note" }, text));
  $("#answers").replaceChildren(...articles, ...notes);
  const metrics = {
    Time: elapsedMs < 1000 ? `${Math.round(elapsedMs)} ms` : `${(elapsedMs / 1000).toFixed(1)} s`,
    "Tokens computed": response.x_jev.tokens_computed.toLocaleString(),
    "Tokens reused": response.x_jev.tokens_reused.toLocaleString(),
  };
  $("#metrics").replaceChildren(
    ...Object.entries(metrics).map(([name, value]) =>
      createElement("div", {}, createElement("dt", {}, name), createElement("dd", {}, value)),
    ),
  );
  $("#metrics").hidden = false;
}

export function clearAnswers(message = "") {
  $("#answers").replaceChildren(...(message ? [createElement("p", { className: "empty" }, message)] : []));
  $("#metrics").hidden = true;
}

function renderAnswer(question, answer) {
  const options = listProbabilities(question, answer);
  const topOption = options.reduce((a, b) => (b[1] > a[1] ? b : a));
  const levels = answer.type === "score" ? question.criteria : null;
  return createElement(
    "article",
    { className: "answer" },
    createElement(
      "div",
      { className: "heading" },
      createElement("h3", { dir: "auto" }, question.instructions),
      createElement(
        "strong",
        { className: "pill", dir: "auto" },
        levels ? levels[options.indexOf(topOption)] : topOption[0],
      ),
    ),
    ...options.map((option) => renderBar(...option, option === topOption)),
    ...(levels
      ? [createElement("p", { className: "note" }, `Score ${answer.score.toFixed(2)}: the expected level`)]
      : []),
  );
}

function describeMedia({ pages, times }) {
  if (pages) return `all ${pages} pages`;
  return `the ${times.length > 1 ? "frames" : "frame"} at ${times.map((time) => +time.toFixed(2)).join(", ")} s`;
}

function listProbabilities(question, answer) {
  if (answer.type === "noul") return Object.entries({ yes: answer.noul, no: 1 - answer.noul });
  if (answer.type === "score") return question.criteria.map((level, i) => [`${i} · ${level}`, answer.probabilities[i]]);
  return [...question.criteria.keys()].map((name) => [name, answer.probabilities[name]]);
}

function renderBar(name, probability, isTopOption) {
  const fill = createElement("span");
  fill.style.width = `${100 * probability}%`;
  return createElement(
    "div",
    { className: isTopOption ? "bar best" : "bar" },
    createElement("bdi", {}, name),
    createElement("span", { className: "track" }, fill),
    createElement("span", { className: "percent" }, `${(100 * probability).toFixed(1)}%`),
  );
}
