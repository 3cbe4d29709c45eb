"""Self-contained web pages. Whatever is put into one is escaped."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_page(template: str, **context: object) -> bytes:
    pages = Environment(
        loader=PackageLoader(__package__, "templates"), autoescape=True, undefined=StrictUndefined
    )
    pages.filters["inline"] = _inline
    return pages.get_template(template).render(**context).encode(errors="replace")


def _inline(picture: bytes) -> str:
    kind = "png" if picture[1:4] == b"PNG" else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
