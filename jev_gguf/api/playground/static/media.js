// The attached images and videos.
import { $, createElement, reportRemoval } from "./dom.js";
import { FileError, FormError } from "./errors.js";

// Browsers report a missing or wrong media type for formats that they cannot display.
const IMAGE_EXTENSIONS = [".heic", ".heif"];
const VIDEO_EXTENSIONS = ".mp4 .m4v .mov .3gp .webm .mkv .avi .mpg .mpeg .vob .ts .mts .m2ts .wmv .asf".split(" ");
export const ACCEPTED_FILE_TYPES = ["image/*", "video/*", ...IMAGE_EXTENSIONS, ...VIDEO_EXTENSIONS].join(",");

const rowsByFile = new Map(); // attached file -> its list item

const getExtension = (name) => name.match(/\.[^.]*$/)?.[0] ?? "";
const isVideo = (file) =>
  file.type.startsWith("video/") || VIDEO_EXTENSIONS.includes(getExtension(file.name).toLowerCase());
const formatMegabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;

export const getAttachedFiles = () => [...rowsByFile.keys()];

export function setFiles(files) {
  getAttachedFiles().forEach(detachFile);
  files.forEach(attachFile);
}

/** Attaches `file` under a unique name: every pasted image is "image.png", and the code snippets read files by name. */
export function attachFile(file) {
  const usedNames = new Set(getAttachedFiles().map((attachedFile) => attachedFile.name.toLowerCase()));
  const extension = getExtension(file.name);
  let name = file.name;
  for (let number = 2; usedNames.has(name.toLowerCase()); number++) {
    name = `${file.name.slice(0, file.name.length - extension.length)}-${number}${extension}`;
  }
  if (name !== file.name) file = new File([file], name, { type: file.type });
  rowsByFile.set(file, $("#media").appendChild(renderFileRow(file)));
}

function detachFile(file) {
  URL.revokeObjectURL($("a", rowsByFile.get(file)).href);
  rowsByFile.get(file).remove();
  rowsByFile.delete(file);
}

function renderFileRow(file) {
  const src = URL.createObjectURL(file);
  const removeButton = createElement(
    "button",
    { type: "button", className: "remove", ariaLabel: `Remove ${file.name}` },
    "×",
  );
  removeButton.addEventListener("click", () => {
    const index = getAttachedFiles().indexOf(file);
    detachFile(file);
    $("#attach").focus();
    reportRemoval(() => {
      setFiles(getAttachedFiles().toSpliced(index, 0, file));
      $("#attach").focus();
    });
  });
  const preview = isVideo(file) ? createElement("video", { src, muted: true }) : createElement("img", { src, alt: "" });
  preview.className = "preview";
  // The server decodes more formats than a browser can display.
  preview.onerror = () => preview.replaceWith(createElement("span", { className: "preview note" }, "No preview"));
  // The name is a download link, so that a pasted or example image can be saved for use with a snippet.
  return createElement(
    "li",
    {},
    preview,
    createElement("a", { href: src, download: file.name }, file.name),
    removeButton,
  );
}

/** Builds the request's `images` and `videos`, where each entry is `encodeFile(file, param, row)`. */
export function buildMediaFields(encodeFile) {
  const fields = {};
  for (const [file, row] of rowsByFile) {
    const field = isVideo(file) ? "videos" : "images";
    (fields[field] ??= []).push(encodeFile(file, `${field}.${fields[field].length}`, row));
  }
  return fields;
}

/** Returns errors for files over `maxBytes`. A browser would report the server's rejection as a network error. */
export function validateFileSizes(maxBytes = Infinity) {
  const limitMessage = `the server's limit is ${formatMegabytes(maxBytes)}`;
  const oversizedFiles = getAttachedFiles().filter((file) => file.size > maxBytes);
  const totalBytes = getAttachedFiles().reduce((sum, file) => sum + file.size, 0);
  if (totalBytes > maxBytes && !oversizedFiles.length) {
    return [
      new FormError(
        `The files total ${formatMegabytes(totalBytes)}, and ${limitMessage}. Remove some.`,
        $("#media-box"),
      ),
    ];
  }
  return oversizedFiles.map(
    (file) =>
      new FormError(
        `${file.name} is ${formatMegabytes(file.size)}, and ${limitMessage}. Attach a smaller copy.`,
        rowsByFile.get(file),
      ),
  );
}

/** Throws if `file` was moved or modified after it was attached, which `fetch` would report as a network error. */
export async function checkReadable(file, row) {
  await file.arrayBuffer().catch(() => {
    throw new FileError(`${file.name} has been moved or changed. Remove it and attach it again.`, row);
  });
}
