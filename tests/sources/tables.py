"""The same samples and columns, in each format that has columns."""

import base64
import csv
import gzip
import io
import json

import msgpack
import pyarrow as pa
import pyarrow.parquet as pq

from testing.helpers import encoded, picture, write
from tests.sources.containers import database, tar_of

IMAGES = [encoded(picture(number, (32, 32))) for number in range(24)]
FORMATS = ["parquet", "links", "arrow", "csv", "jsonl", "base64", "tar", "tar.gz", "tar of a folder", "lmdb"]
FORMATS += ["metadata.csv", "metadata.jsonl", "metadata.parquet", "json beside"]


def as_csv(rows):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def written(folder, format, rows):
    """Returns `data.path`. Each row's caption is its number."""
    rows = [{"text": str(number)} | row for number, row in enumerate(rows)]
    files = {f"{number:02d}.png": IMAGES[number] for number in range(len(rows))}
    linked = [{"file_name": name} | row for name, row in zip(files, rows, strict=True)]
    embedded = [{"image": image} | row for image, row in zip(IMAGES, rows, strict=False)]
    beside = {f"{number:02d}.json": json.dumps(row, default=str).encode() for number, row in enumerate(rows)}
    folder.mkdir(exist_ok=True)
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(embedded), folder / "a.parquet", row_group_size=4)
    elif format == "arrow":
        table = pa.Table.from_pylist(embedded)
        with pa.ipc.new_stream(folder / "a.arrow", table.schema) as stream:
            stream.write_table(table, 5)
    elif format == "base64":
        inline = [row | {"image": base64.b64encode(row["image"]).decode()} for row in embedded]
        return write(folder / "a.jsonl", as_jsonl(inline))
    elif format == "tar of a folder":
        texts = [(name.replace("png", "txt"), str(number).encode()) for number, name in enumerate(files)]
        write(folder / "a.tar", tar_of(*files.items(), *texts, ("metadata.csv", as_csv(linked).encode())))
    elif format.startswith("tar"):
        members, pack = sorted((files | beside).items()), gzip.compress if format.endswith("gz") else bytes
        for start in range(0, len(members), 8):
            write(folder / f"{start:02d}.{format}", pack(tar_of(*members[start : start + 8])))
    elif format == "lmdb":
        database(folder, {f"{number:02d}": msgpack.packb(row) for number, row in enumerate(embedded)})
    else:
        for name, content in (files | (beside if format == "json beside" else {})).items():
            write(folder / name, content)
        table = folder / (format if "." in format else f"a.{format}".replace("links", "parquet"))
        if table.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(linked), table, row_group_size=4)
        elif format != "json beside":
            write(table, as_csv(linked) if table.suffix == ".csv" else as_jsonl(linked))
        return table if format in ("links", "csv", "jsonl") else folder
    return folder
