"""`rollstore info`"""

import rollstore as rs
from rollstore_cli.options import Format, FormatOption, StorePath
from rollstore_cli.output import counted, print_rows, printable, size


def info(store: StorePath, format: FormatOption = Format.table) -> None:
    """Say what a store holds."""
    opened = rs.open(store)
    found = opened.info()
    fields = found["fields"]
    if format == Format.csv:
        print_rows(list(fields[0]) if fields else ["name"], [list(field.values()) for field in fields], format)
    elif format != Format.table:
        print_rows([*found, "facts"], [[*found.values(), opened.facts]], format)
    else:
        counts = f"{counted(found['episodes'], 'episode')}, {counted(found['steps'], 'step')}"
        print(printable(f"{store}: {counts}, {size(found['bytes'])}"))
        rows = [
            [
                field["name"],
                field["axis"] + (" (annotation)" if field["annotation"] else ""),
                field["dtype"],
                "x".join(map(str, field["shape"])),
                field["codec"] or "",
                field["episodes"],
                size(field["bytes"]),
                f"{field['compression']:g}x, {size(field['bytes'] / field['entries'])} a frame"
                if field["compression"]
                else "",
            ]
            for field in fields
        ]
        if rows:
            print()
            print_rows(["field", "axis", "dtype", "shape", "codec", "episodes", "size", "compression"], rows, format)
