"""Writes docs/job.md from the schema. Run it with `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from orchestrator import Job
from orchestrator.job.messages import fields

HEAD = """# Job reference

A job is a YAML file. Only `model.path` and `data.path` are required. Any key can be set on the command line:

```sh
orchestrator train jobs/demo.yaml train.steps=200 'data.resolution=[32,64]' 'data.default_caption=a photo'
```

Relative paths start at the current folder. An empty value restores the default, and an unknown key is an error that
suggests the nearest one. A job file may have up to 1 MB. `make docs` generates this page from the schema.
"""


def page() -> str:
    lines, section = [HEAD.rstrip()], None
    for key, field in fields(Job):
        if key.partition(".")[0] != section:
            section = key.partition(".")[0]
            lines += ["", f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        default = json.dumps(field.default) if not field.is_required() and field.default is not None else None
        shown = "required" if field.is_required() else f"`{default.strip(chr(34)) or default}`" if default else "unset"
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
        lines.append(f"| `{key}` | {shown} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("job.md").write_text(page())
