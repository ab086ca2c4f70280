// DOM and text helpers of all pages.
const getElement = (selector) => document.querySelector(selector);
const getElements = (selector) => [...document.querySelectorAll(selector)];
const normaliseText = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();
const capitaliseText = (text) => text.charAt(0).toUpperCase() + text.slice(1);
const joinTexts = (...texts) => texts.filter(Boolean).join(" · ");
const formatInteger = (value) => Math.round(value).toLocaleString("en");
const formatCount = (count, singular, plural = `${singular}s`) => `${formatInteger(count)} ${count === 1 ? singular : plural}`;
const formatLength = (metres) => (metres < 1000 ? `${formatInteger(metres)} m` : `${(metres / 1000).toFixed(1)} km`);
const formatArea = (m2) => (m2 < 1e4 ? `${formatInteger(m2)} m²` : m2 < 1e6 ? `${(m2 / 1e4).toFixed(1)} hectares` : `${(m2 / 1e6).toFixed(2)} km²`);
const formatPosition = ({ latitude, longitude }) => `${latitude.toFixed(5)},\u00a0${longitude.toFixed(5)}`;
const sumValues = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

// Text from a file enters the page as a property or as a text node, never as markup. Falsy `children` are skipped.
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function createSvgElement(tag, attributes = {}, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function createSwatch(colour, shape = "") {
  const swatch = createElement("span", { className: `swatch ${shape}` });
  swatch.style.setProperty("--colour", colour);
  return swatch;
}

const setChildren = (selector, children) => getElement(selector).replaceChildren(...children.filter(Boolean));
