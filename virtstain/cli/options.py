"""Options that several commands take."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Option

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Options = TypeVar("Options", bound="DataclassInstance")

Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Verbose = Annotated[bool, Option("--verbose", help="Show tracebacks and libraries' warnings.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output, once the new one is whole.")]
SlideMpp = Annotated[
    float | None,
    Option(metavar="X", help="Microns per level-0 pixel; overrides what the slide records."),
]
OwnMpp = Annotated[float | None, Option(metavar="X", help="Like --slide-mpp, for that input alone.")]
Seed = Annotated[int, Option(metavar="N", help="Decides every random choice.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda, cuda:N or mps.", show_default="the best")]
ModelName = Annotated[
    str | None,
    Option(metavar="NAME|DIR", help="A built-in model or a model's folder.", show_default="he-panck"),
]
Positive = Annotated[
    list[str] | None,
    Option(metavar="CLASS|VALUE", help="A QuPath class or mask value that carries the marker. Repeatable."),
]
Precision = Annotated[
    str | None,
    Option(metavar="fp32|fp16|bf16", parser=str.lower, help="By default the fastest that the device has."),
]


def options_from(kind: type[Options], arguments: Mapping[str, Any], **converted: Any) -> Options:
    """A command's `arguments` have the names of the library's fields, but for those that are `converted`."""
    given = {**arguments, **converted}
    return kind(**{field.name: given[field.name] for field in fields(kind)})
