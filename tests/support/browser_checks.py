"""Checks on a page in Chromium that the tests of `situation.html` and of the app share."""

import re

_CONTRAST_SCRIPT = """() => {
  const parseColour = (text) => text.match(/[\\d.]+/g).map(Number);
  const computeLuminance = (colour) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => {
    const value = colour[index] / 255;
    return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  }, 0.05);
  const findBackground = (element) => {
    const colour = parseColour(getComputedStyle(element).backgroundColor);
    return colour[3] === 0 ? findBackground(element.parentElement) : colour;
  };
  const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
  return [...document.body.querySelectorAll("*")].filter((element) => {
    if (!hasText(element) || !element.checkVisibility() || element.matches(".leaflet-disabled *")) return false;
    const values = [parseColour(getComputedStyle(element).color), findBackground(element)].map(computeLuminance);
    return Math.max(...values) / Math.min(...values) < 4.5;
  }).map((element) => element.outerHTML);
}"""


def find_low_contrast_elements(page):
    """Return the HTML of each visible element of `page` whose text misses the WCAG AA contrast of 4.5."""
    return page.evaluate(_CONTRAST_SCRIPT)


def read_displayed_totals(page):
    """Return the building counts that `page` shows, by their key in `situation.json`."""
    values = page.locator("#totals strong").all_inner_texts()
    return dict(zip(("flooded", "cut_off", "unsure", "not_seen"), map(int, values), strict=False))


def count_pdf_pages(page, **options):
    return len(re.findall(rb"/Type /Page\b", page.pdf(**options)))


def is_uncovered(page, selector):
    """Return True if the centre of `selector` is inside the viewport of `page`, and no other element covers it."""
    return page.locator(selector).evaluate(
        """(element) => {
          const { x, y, width, height } = element.getBoundingClientRect();
          return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
        }"""
    )
