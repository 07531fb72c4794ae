// Drives the Upload page: reads a file, previews its invoices, sends them and polls for their results.
// Every value from the file or the server is inserted as text, never as markup.

const ROWS_PER_PAGE = 100;
const POLL_INTERVAL_MS = 1000;
const MAX_POLL_INTERVAL_MS = 15000;
const STATE_LABELS = {
  invalid: "Invalid",
  rejected: "Rejected",
  dismissed: "Dismissed",
  failed: "Failed",
  in_doubt: "In doubt",
  retrying: "Retrying",
  correction: "Correction",
  ready: "Ready",
  pending: "Pending",
  accepted: "Accepted",
};
const STATE_ORDER = Object.keys(STATE_LABELS);
const SENDABLE_STATES = ["ready", "correction"];
const REFUSED_STATES = ["invalid", "rejected", "dismissed"];
const OPEN_STATES = ["pending", "retrying"];

const getElement = (id) => document.getElementById(id);
const form = getElement("upload");
const batchSize = Number(form.dataset.batchSize);

let upload = null; // The selected file, and its invoices with their latest results.
let isSending = false;

class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
const formatCount = (count) => `${count.toLocaleString("en")} invoice${count === 1 ? "" : "s"}`;
const selectInvoices = (states) => upload.invoices.filter((invoice) => states.includes(invoice.result?.state));

// Rejects with an AbortError once another file is selected.
async function postJson(path, body) {
  const { signal } = upload.controller;
  const headers = { Accept: "application/json", "X-Key-Id": form.dataset.keyId };
  while (true) {
    const response = await fetch(`/console/upload/${path}`, { method: "POST", headers, signal, body: JSON.stringify(body) });
    if (response.ok) return response.json();
    if (response.status !== 429) {
      const { detail } = await response.json().catch(() => ({}));
      throw new RequestError(detail ?? `The server responded with HTTP ${response.status}.`, response.status);
    }
    await sleep(POLL_INTERVAL_MS);
  }
}

// After a failure, "Try again" repeats `step`, which continues with the invoices that it has not finished.
async function runStep(step) {
  getElement("failure").hidden = true;
  try {
    await step();
  } catch (error) {
    if (error.name === "AbortError") return;
    getElement("failure-message").textContent =
      error instanceof TypeError ? "The server could not be reached." : error.message;
    getElement("sign-in").hidden = error.status !== 403;
    getElement("resume").hidden = error.status === 413 || error.status === 422;
    getElement("resume").onclick = () => runStep(step);
    getElement("failure").hidden = false;
    getElement("progress").hidden = true;
    getElement("summary").hidden = !upload.invoices;
    getElement("status").textContent = "Interrupted";
  }
}

function showStatus(text, doneCount, totalCount) {
  const progress = getElement("progress");
  getElement("summary").hidden = false;
  getElement("status").textContent = text;
  progress.hidden = doneCount === undefined;
  progress.max = totalCount || 1;
  progress.value = doneCount ?? 0;
}

function createElement(tagName, className, text) {
  return Object.assign(document.createElement(tagName), { className, textContent: text, dir: "auto" });
}

function buildRow({ number, row_number, result, messages }) {
  const row = getElement("invoice-row").content.cloneNode(true);
  const setText = (selector, text) => (row.querySelector(selector).textContent = text ?? "");
  setText(".number bdi", number ?? "No number");
  setText(".reference bdi", result.buyer);
  setText(".badge", STATE_LABELS[result.state]);
  setText(".type", result.label);
  setText(".row", row_number);
  setText(".amount", result.amount);
  row.querySelector(".badge").classList.add(result.state);
  if (result.id) row.querySelector(".number").href = `/console/documents/${result.id}`;
  const errors = messages ?? (result.errors ?? []).map((error) => error.message);
  const warnings = (result.warnings ?? []).map((warning) => warning.message);
  if (result.state === "correction") warnings.unshift(`Replaces a rejected invoice of ${result.previous_amount}.`);
  row.querySelector(".reasons").append(
    ...errors.map((text) => createElement("li", "bad", text)),
    ...warnings.map((text) => createElement("li", "warn", text)),
  );
  return row;
}

function renderInvoices() {
  const groups = STATE_ORDER.map((state) => [state, selectInvoices([state])]).filter(([, group]) => group.length);
  const invoices = groups.flatMap(([, group]) => group);
  getElement("counts").replaceChildren(
    ...groups.map(([state, group]) =>
      createElement("span", `badge ${state}`, `${STATE_LABELS[state]}: ${group.length.toLocaleString("en")}`),
    ),
  );
  getElement("invoices").replaceChildren(...invoices.slice(0, upload.visibleCount).map(buildRow));
  getElement("more-rows").hidden = invoices.length <= upload.visibleCount;
  getElement("preview").hidden = !invoices.length;
}

// Posts `invoices` in the file's order, and stores each one's result.
async function processInBatches(path, invoices, buildEntry, reportProgress) {
  for (let start = 0; start < invoices.length; start += batchSize) {
    reportProgress(start);
    const batch = invoices.slice(start, start + batchSize);
    const results = await postJson(path, { entries: batch.map(buildEntry) });
    batch.forEach((invoice, index) => {
      const { label, buyer, amount } = invoice.result ?? {};
      invoice.result = { label, buyer, amount, ...results[index] };
    });
    renderInvoices();
  }
}

// Locates each error in its cell, and builds the file of the refused rows.
async function updateRefusedRows() {
  const refusedInvoices = selectInvoices(REFUSED_STATES);
  if (refusedInvoices.every((invoice) => invoice.messages)) return;
  const errors = Object.fromEntries(refusedInvoices.map(({ index, result }) => [index, result.errors ?? []]));
  const report = await postJson("errors", { file: upload.file, errors });
  for (const invoice of refusedInvoices) invoice.messages = report.messages[invoice.index];
  const link = getElement("refused-rows");
  URL.revokeObjectURL(link.href);
  link.href = URL.createObjectURL(new Blob([Uint8Array.from(atob(report.content), (text) => text.charCodeAt(0))]));
  link.download = `${upload.name.replace(/(\.errors)?\.\w+$/, "")}.errors.${report.file_format}`;
  link.hidden = false;
  renderInvoices();
}

async function readFile(file) {
  if (file.size > form.dataset.maxFileBytes) {
    throw new RequestError(`The file is larger than ${form.dataset.maxFileBytes >> 20} MiB. Split it.`, 413);
  }
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    reader.onload = resolve;
    reader.onerror = () => reject(new RequestError("The file has changed or moved. Select it again.", 422));
    reader.readAsDataURL(file);
  });
  const getOption = (name) => form.elements[name].value.trim() || null;
  return {
    content: reader.result.split(",")[1] ?? "",
    sheet_name: getOption("sheet_name"),
    date_order: getOption("date_order"),
    decimal_separator: getOption("decimal_separator"),
    ignored_columns: (getOption("ignored_columns") ?? "").split(",").map((title) => title.trim()).filter(Boolean),
  };
}

async function previewInvoices() {
  const current = upload;
  if (!current.invoices) {
    showStatus("Reading the file…", 0, 1);
    current.file = await readFile(current.source);
    current.controller.signal.throwIfAborted();
    const { invoices, notices } = await postJson("read", { file: current.file });
    current.invoices = invoices.map((invoice, index) => ({
      ...invoice,
      index,
      result: invoice.request ? null : { state: "invalid" },
    }));
    getElement("notices").replaceChildren(...notices.map((notice) => createElement("li", "", notice)));
  }
  const unchecked = current.invoices.filter((invoice) => !invoice.result);
  await processInBatches("check", unchecked, ({ request }) => ({ request }), (doneCount) =>
    showStatus(`Checking ${formatCount(current.invoices.length)}…`, doneCount, unchecked.length),
  );
  await updateRefusedRows();
  const sendableCount = selectInvoices(SENDABLE_STATES).length;
  if (!sendableCount && selectInvoices(OPEN_STATES).length) return runStep(followInvoices);
  showStatus(
    sendableCount
      ? `${sendableCount.toLocaleString("en")} of ${formatCount(current.invoices.length)} can be sent. Nothing has been sent yet`
      : "This file has nothing new to send",
  );
  getElement("send").textContent = `Send ${formatCount(sendableCount)}`;
  getElement("send").hidden = !sendableCount;
}

async function sendInvoices() {
  const invoices = selectInvoices(SENDABLE_STATES);
  getElement("send").hidden = true;
  getElement("controls").disabled = isSending = true;
  try {
    await processInBatches("send", invoices, ({ request, result }) => ({ request, version: result.version }), (doneCount) =>
      showStatus(`Sending ${formatCount(invoices.length)}. Keep this page open`, doneCount, invoices.length),
    );
  } finally {
    getElement("controls").disabled = isSending = false;
  }
  await runStep(followInvoices);
}

async function followInvoices() {
  const { signal } = upload.controller;
  const totalCount = upload.invoices.length;
  const reportProgress = () => {
    const openCount = selectInvoices(OPEN_STATES).length;
    showStatus(`Waiting for the results of ${formatCount(openCount)}. You can leave this page`, totalCount - openCount, totalCount);
  };
  let intervalMs = POLL_INTERVAL_MS;
  let invoices = selectInvoices(OPEN_STATES);
  while (invoices.length) {
    await processInBatches("status", invoices, ({ result }) => ({ id: result.id }), reportProgress);
    await updateRefusedRows();
    const polledCount = invoices.length;
    invoices = selectInvoices(OPEN_STATES);
    intervalMs = invoices.length < polledCount ? POLL_INTERVAL_MS : Math.min(intervalMs * 1.3, MAX_POLL_INTERVAL_MS);
    if (invoices.length) await sleep(intervalMs);
    signal.throwIfAborted();
  }
  await updateRefusedRows();
  showStatus(`Finished: ${selectInvoices(["accepted"]).length.toLocaleString("en")} of ${formatCount(totalCount)} accepted`);
}

form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("change", () => {
  const source = form.elements.file.files[0] ?? upload?.source;
  if (!source) return;
  upload?.controller.abort();
  upload = { source, name: source.name, controller: new AbortController(), visibleCount: ROWS_PER_PAGE };
  for (const id of ["preview", "send", "refused-rows"]) getElement(id).hidden = true;
  for (const id of ["counts", "notices"]) getElement(id).replaceChildren();
  getElement("file-name").textContent = source.name;
  runStep(previewInvoices);
});
// Otherwise selecting the same file again, after editing it, would raise no change event.
form.elements.file.addEventListener("click", (event) => (event.target.value = ""));
getElement("send").addEventListener("click", () => runStep(sendInvoices));
getElement("more-rows").firstElementChild.addEventListener("click", () => {
  upload.visibleCount += 10 * ROWS_PER_PAGE;
  renderInvoices();
});
addEventListener("beforeunload", (event) => isSending && event.preventDefault());
