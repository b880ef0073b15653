"""Options shared by the commands that run a model on photos."""

from typing import Annotated

import typer

Providers = Annotated[
    list[str] | None,
    typer.Option("--provider", metavar="NAME", help="An ONNX Runtime provider, such as cuda. Repeat it for several."),
]
Threads = Annotated[int | None, typer.Option(help="Threads for the model. Default: one for each core.")]
