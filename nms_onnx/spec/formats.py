"""Opening what earlier releases stored. Each kind of file has a format number and a list of migrations.

A new key whose default is the old behaviour needs no migration. Any other change needs a new number.
"""

from collections.abc import Callable, Sequence
from typing import Any

from nms_onnx.core.errors import InputError

Table = dict[str, Any]
Migration = Callable[[Table], Table]  # from one format to the next


def migrate_table(stored: Table, migrations: Sequence[Migration], label: object) -> Table:
    """`stored` in the newest format, without its `format` key. The first of `migrations` starts from format 1."""
    number, newest = stored.get("format"), len(migrations) + 1
    if type(number) is not int or number < 1:
        raise InputError(f"{label} has format {number!r}, which does not exist. Write the number {newest}.")
    if number > newest:
        raise InputError(
            f"{label} has format {number}, but this release reads up to format {newest}. Upgrade nms-onnx."
        )
    table = {key: value for key, value in stored.items() if key != "format"}
    for migrate in migrations[number - 1 :]:
        table = migrate(table)
    return table
