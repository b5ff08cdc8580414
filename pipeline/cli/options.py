"""Options that several commands have."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Examples = Annotated[
    str | None, typer.Option(metavar="FILE", help="A file of texts with answers, for few-shot prompting.")
]
Shots = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Number of examples in each prompt.  [default: 8]")
]
