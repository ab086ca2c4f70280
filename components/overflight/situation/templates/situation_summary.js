// The totals, and the flights, layers and messages from which they come.
const formatHomes = (count) => (count === 1 ? "home" : "homes");

// Return the tiles of the totals, each with the name of the list filter that shows its features.
function listTotalTiles() {
  const { buildings: homes, road_m: roads, access, people, flood_water_m2, unsure_water_m2 } = situation.totals, { colours } = situation;
  if (!situation.hasFloodStates) {
    return [{ colour: colours.dry, value: formatInteger(homes.total), label: "buildings" }, { colour: colours.dry, value: formatLength(roads.total), label: "of road" }];
  }
  const createHomeTile = (name, filter, note) => {
    const key = name.replace(" ", "_"), peopleText = people?.[key] !== undefined && formatCount(people[key], "person", "people");
    return { colour: colours[name], value: formatInteger(homes[key]), label: `${formatHomes(homes[key])} ${name}`, note: joinTexts(peopleText, note), filter };
  };
  const homeCount = homes.flooded + homes.dry + homes.unsure + homes.not_seen, uncertainLength = roads.unsure + roads.not_seen;
  return [
    createHomeTile("flooded", "Flooded homes", `of ${formatInteger(homeCount)}; ${formatInteger(homes.dry)} dry`),
    createHomeTile("cut off", "Homes cut off", access.unknown ? `${formatInteger(access.unknown)} more with unknown access` : "none with unknown access"),
    createHomeTile("unsure", "Unsure homes", "may be flooded"),
    createHomeTile("not seen", "Homes not seen", "hidden, or beyond the imagery"),
    {
      colour: situation.waterColours.flood,
      value: formatLength(roads.flooded),
      label: "of road under water",
      note: uncertainLength >= 0.5 ? `${formatLength(uncertainLength)} more unsure or not seen` : `${formatArea(flood_water_m2 - unsure_water_m2)} of flood water`,
      filter: "Roads under water",
    },
  ];
}

function createTotalItems(isInteractive) {
  return listTotalTiles().map(({ colour, value, label, note, filter }) => {
    const content = createElement("span", {}, createElement("strong", {}, value), ` ${label} `, createElement("small", {}, note));
    const item = createElement("li", {}, isInteractive && filter ? createElement("button", { onclick: () => applyFilter(filter) }, content) : content);
    item.style.setProperty("--colour", colour);
    return item;
  });
}

function describeImagery() {
  const { flown, surveyed_m2: area, inputs } = situation.totals, datedFlights = getFlights().filter(({ to }) => to);
  const latestTime = datedFlights.at(-1)?.to ?? flown?.to;
  const timeText = latestTime ? `${datedFlights.length > 1 ? "Last flown" : "Flown"} ${formatTimeAndAge(latestTime)}` : "The imagery has no capture time";
  return joinTexts(timeText, `${formatArea(area)} in ${formatCount(inputs.placed, "image")}`);
}

// Return sentences on the change since the previous flight, on older parts, and on excluded images.
function listNotices() {
  const { change, pins = [], left_out: excludedInputs } = situation.totals, floodedPinCount = pins.filter(({ flooded }) => flooded).length;
  const describeChange = ({ buildings, road_m }) => `${formatCount(buildings, "home")} and ${formatLength(road_m)} of road`;
  const olderFeatures = situation.features.filter(isFromEarlierFlight);
  const olderExtent = { buildings: olderFeatures.filter(isBuilding).length, road_m: sumValues(olderFeatures.map(({ length_m }) => length_m)) };
  return [
    change && `Since the previous flight, ${describeChange(change.newly_flooded)} are newly flooded, and ${describeChange(change.dry_again)} are dry again.`,
    olderFeatures.length && `${describeChange(olderExtent)} were last seen on an earlier flight, the oldest ${formatAge(olderFeatures.map(({ seen_at }) => seen_at).sort()[0])}.`,
    excludedInputs.length && `${formatCount(excludedInputs.length, "image is", "images are")} left out of these totals${floodedPinCount ? `, and ${formatCount(floodedPinCount, "of them shows", "of them show")} flooding` : ""}.`,
  ].filter(Boolean);
}

const formatOptionName = (option) => capitaliseText(option.replace(/^--/, "").replaceAll(/[-_]/g, " "));

function describeLayer({ summary, omitted, warnings }) {
  const exampleTexts = omitted.filter(({ examples }) => examples.length).map(({ reason, examples }) => `${capitaliseText(reason)}: ${examples.join(", ")}.`);
  return [summary, ...exampleTexts, ...warnings].join(" ");
}

function createSourceSection(title, entries) {
  const items = entries.map(([heading, text]) => createElement("li", {}, heading && createElement("strong", {}, createElement("bdi", {}, heading)), createElement("span", {}, text)));
  return items.length && createElement("section", {}, createElement("h2", {}, title), createElement("ul", { className: "entries" }, ...items));
}

function describeFlight(flight, index, flights) {
  const isLastSeenHere = ({ seen_at }) => flight.from && seen_at && new Date(seen_at) >= new Date(flight.from) && !(new Date(seen_at) >= new Date(flights[index + 1]?.from ?? NaN));
  const homeCount = situation.features.filter((feature) => isBuilding(feature) && isLastSeenHere(feature)).length;
  return [flight.to ? formatTimeAndAge(flight.to) : "No capture time", joinTexts(formatCount(flight.inputs, "image"), homeCount && `the newest view of ${formatCount(homeCount, "home")}`)];
}

function renderSummary() {
  const { layers = {}, messages = [], left_out: excludedInputs } = situation.totals, notices = listNotices();
  getElement("#subtitle").textContent = joinTexts(describeImagery(), situation.incident && situation.siteName);
  setChildren("#totals", createTotalItems(true));
  const sourcesLabel = messages.length ? `Read ${formatCount(messages.length, "warning")}` : excludedInputs.length && "See why";
  setChildren("#notices", [notices.join(" "), sourcesLabel && createElement("button", { className: "link", onclick: () => selectTab("sources") }, sourcesLabel)]);
  setChildren("#source-sections", [
    createSourceSection("Warnings", messages.map((message) => ["", message])),
    createSourceSection("Flights", getFlights().map(describeFlight).reverse()),
    createSourceSection("Layers", Object.entries(layers).map(([option, layer]) => [formatOptionName(option), describeLayer(layer)])),
    createSourceSection("Left out of the totals", excludedInputs.map(({ image, reason }) => [image, capitaliseText(reason)])),
  ]);
}
