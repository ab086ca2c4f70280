// Adding imagery, layers and options, and the progress of mapping them.
let upload;

const addInput = (option, source) => sendAction("POST", "inputs", { ...source, option, flown_at: getElement("#flown-at").value }).then((result) => {
  // The time belongs to one flight, and must not date the next one.
  if (result && !option) getElement("#flown-at").value = "";
});

// Return [relative path, File] pairs for the dropped file or directory `entry`.
async function listDroppedFiles(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((resolve, reject) => entry.file(resolve, reject))]];
  const reader = entry.createReader(), files = [];
  for (let entries; (entries = await new Promise((resolve, reject) => reader.readEntries(resolve, reject))).length; ) {
    for (const child of entries) files.push(...(await listDroppedFiles(child)));
  }
  return files;
}

async function uploadFiles(option, files) {
  const [oversizedName] = files.find(([, file]) => file.size > MAX_FILE_BYTES) ?? [];
  if (oversizedName) throw new Error(`${oversizedName} exceeds the upload limit of ${MAX_FILE_BYTES / 1e9} GB a file. Choose it on this computer instead.`);
  if (upload) throw new Error("Another upload is in progress. Drop these files when it has finished.");
  const batch = crypto.randomUUID().slice(0, 8);
  upload = { label: "Copying files. Keep this tab open", done: 0, total: sumValues(files.map(([, file]) => file.size)) };
  try {
    for (const [name, file] of files) {
      for (let offset = 0; offset < Math.max(file.size, 1); offset += CHUNK_BYTES) {
        const chunk = file.slice(offset, offset + CHUNK_BYTES);
        await sendRequest("PUT", buildUrl(`uploads/${batch}`, { name, offset, size: file.size }), chunk);
        if (upload.isCancelled) return;
        upload.done += chunk.size;
        renderRun();
      }
    }
    await addInput(option, { batch });
  } finally {
    upload = undefined;
    renderRun();
  }
}

async function handleDrop(event) {
  event.preventDefault();
  highlightDropTarget();
  const option = event.target.closest(".drop-target")?.dataset.option ?? "";
  const items = [...event.dataTransfer.items].filter(({ kind }) => kind === "file").map((item) => [item.webkitGetAsEntry(), item.getAsFile()]);
  try {
    const files = (await Promise.all(items.map(([entry, file]) => (entry ? listDroppedFiles(entry) : [[file.name, file]])))).flat();
    if (files.length) await uploadFiles(option, files);
  } catch (error) {
    showError(error);
  }
}

function highlightDropTarget(activeTarget) {
  for (const target of getElements(".drop-target")) target.classList.toggle("active", target === activeTarget);
}

const formatTimeLeft = (seconds) => (seconds < 55 ? `${5 * Math.ceil(seconds / 5 || 1)} s` : seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`);

function renderRun() {
  const { error, isPaused } = incidentStatus, progress = upload ?? incidentStatus.progress, bar = getElement("#run-progress");
  const text = progress?.label ?? (!error && !isPaused ? "" : error ? `${capitaliseText(error)}${isPaused ? " Replace or remove it under Data, and go on." : ""}` : "Mapping is paused. What is finished is kept.");
  getElement("#run").hidden = !progress && !isPaused && !error;
  getElement("#run").classList.toggle("error", Boolean(error && !progress));
  if (getElement("#run-text").textContent !== text) getElement("#run-text").textContent = text;
  getElement("#resume").hidden = Boolean(progress) || !isPaused;
  bar.hidden = getElement("#cancel").hidden = !progress;
  const isMeasured = progress?.total && progress.done < progress.total;
  if (isMeasured) bar.value = progress.done / progress.total;
  else bar.removeAttribute("value");
  getElement("#run-time").textContent = isMeasured ? joinTexts(`${Math.floor((100 * progress.done) / progress.total)}%`, progress.seconds_left && `about ${formatTimeLeft(progress.seconds_left)} left in this step`) : "";
}

const createEntry = (heading, text, button) => createElement("li", { className: "title-row" }, createElement("div", {}, createElement("strong", {}, createElement("bdi", {}, heading)), createElement("span", {}, text)), button);

function renderInputs() {
  const { tasks, reports, options, progress, isPaused, hasGallery } = incidentStatus;
  const createRemoveButton = ({ key, label }) => createElement("button", { className: "link", ariaLabel: `Remove ${label}`, onclick: () => sendAction("DELETE", `queue/${key}`) }, "Remove");
  const listedTasks = tasks.filter((task) => !("incident" in task.options || "author" in task.options));
  getElement("#task-section").hidden = !listedTasks.length;
  setChildren("#tasks", listedTasks.map((task) => createEntry(task.label, progress ? "In progress" : isPaused ? "Paused" : "Waiting for imagery", !progress && createRemoveButton(task))));
  setChildren("#reports", reports.map(([label, outcome]) => createEntry(label, outcome)));
  getElement("#gallery").hidden = !hasGallery;
  for (const slot of getElements("#layers li")) {
    const { option } = slot.dataset, note = slot.querySelector("small"), layer = findLayerReport(option);
    const isPending = tasks.some((task) => option in task.options);
    slot.classList.toggle("filled", Boolean(options[option]));
    slot.querySelector(".remove").hidden = !options[option];
    note.textContent = layer && !isPending ? describeLayer(layer) : options[option] ?? note.dataset.description;
  }
  for (const input of getElements("#options input")) input.defaultValue = options[input.name] ?? "";
}

const findLayerReport = (option) => Object.entries(situation?.totals.layers ?? {}).find(([name]) => formatOptionName(name) === formatOptionName(option))?.[1];

for (const target of getElements(".drop-target")) {
  const { option } = target.dataset;
  target.querySelector(".choose").onclick = async () => {
    const path = await choosePath(option ? `Choose the layer: ${formatOptionName(option).toLowerCase()}` : "Choose a directory of photos, a video or a mosaic");
    if (path) addInput(option, { path });
  };
  target.querySelector(".remove")?.addEventListener("click", () => sendAction("POST", "options", { [option]: "none" }));
}
getElement("#options").onsubmit = async (event) => {
  event.preventDefault();
  const changedInputs = getElements("#options input").filter((input) => input.value !== input.defaultValue);
  if (changedInputs.length && (await sendAction("POST", "options", Object.fromEntries(changedInputs.map(({ name, value }) => [name, value.trim() || "none"]))))) event.target.reset();
};
getElement("#cancel").onclick = () => (upload ? (upload.isCancelled = true) : sendAction("POST", "queue/cancel"));
getElement("#resume").onclick = () => sendAction("POST", "queue/resume");
addEventListener("dragover", (event) => {
  event.preventDefault();
  highlightDropTarget(event.target.closest(".drop-target"));
});
addEventListener("dragleave", () => highlightDropTarget());
addEventListener("drop", handleDrop);
