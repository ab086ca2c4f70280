"""Rendering Jinja templates. In HTML and XML templates, every value is escaped."""

from functools import cache
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, select_autoescape


def render_template(packages: str | tuple[str, ...], template_name: str, **values: Any) -> str:
    """Render `template_name` with the variables `values`, searching the `templates` directory of each of `packages`."""
    environment = _create_environment((packages,) if isinstance(packages, str) else packages)
    return environment.get_template(template_name).render(values)


@cache
def _create_environment(packages: tuple[str, ...]) -> Environment:
    loader = ChoiceLoader([PackageLoader(package) for package in packages])
    environment = Environment(
        loader=loader, autoescape=select_autoescape(), undefined=StrictUndefined, keep_trailing_newline=True
    )
    environment.filters["percent"] = lambda value: "" if value is None else f"{100 * value:.1f}"
    environment.filters["signed"] = lambda value: f"{100 * value:+z.1f}"
    environment.filters["printable"] = lambda value: "".join(filter(str.isprintable, str(value)))
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment
