"""`python -m jzch describe` lists the saved tables."""

import json
import sys

from jzch._shell import _text
from jzch._shell._source import Source


def describe(source: Source, as_json: bool) -> None:
    ordered = sorted(source.tables, key=lambda table: table.name)
    tables = [{"name": table.name, "size": table.size(), **table.facts()} for table in ordered]
    if as_json:
        print(json.dumps({**source.about, "tables": tables}, indent=2))
    else:
        print(f"{source.title}, with {len(tables)} table{'s' * (len(tables) != 1)}")
        if tables:
            print(_text.aligned([[*tables[0]], *([*table.values()] for table in tables)]))
    if source.note:
        print(source.note, file=sys.stderr)
