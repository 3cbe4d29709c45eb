"""Web pages from templates. Whatever is put into one is escaped."""

import base64

from jinja2 import Environment, PackageLoader, StrictUndefined


def render_page(template: str, package: str = "virtstain.reports", /, **context: object) -> bytes:
    """`template` is a file in the `templates` folder of `package`."""
    pages = Environment(loader=PackageLoader(package), autoescape=True, undefined=StrictUndefined)
    pages.filters["inline"] = inline
    return pages.get_template(template).render(**context).encode(errors="replace")


def inline(picture: bytes) -> str:
    """A PNG or JPEG as a data URL."""
    kind = "png" if picture[1:4] == b"PNG" else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"
