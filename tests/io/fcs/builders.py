"""FCS files built from the standard, independently of the code under test."""

import struct

import numpy as np

from somscape.io.fcs import open_fcs

DATA_START = 4000


def pack_events(rows, kinds, bits, order):
    endian = "little" if order[0] in "13" else "big"

    def pack_value(value, kind, n_bits):
        if kind == "A":
            return str(value).rjust(n_bits).encode()
        if kind == "I":
            word = int(value).to_bytes(-(-n_bits // 8), endian)
        else:
            word = struct.pack({"little": "<", "big": ">"}[endian] + kind.lower(), value)
        return word[2:] + word[:2] if order == "3,4,1,2" else word

    return b"".join(
        pack_value(*field) for row in rows for field in zip(row, kinds, bits, strict=True)
    )


def build_fcs(
    rows,
    names=None,
    *,
    kind="F",
    bits=32,
    order="1,2,3,4",
    version="3.1",
    keywords=None,
    header_data=None,
    text_data=None,
    supplement=b"",
    has_next=False,
):
    """Return a data set. A keyword of None is omitted; `*_data` override the true offsets."""
    names = names or [f"FL{j + 1}-A" for j in range(len(rows[0]))]
    kinds = kind if len(kind) > 1 else kind * len(names)
    bits = [bits] * len(names) if isinstance(bits, int) else bits
    data = pack_events(rows, kinds, bits, order)
    true = (DATA_START, DATA_START + len(data) - 1)
    text = {"$BYTEORD": order, "$DATATYPE": kinds[0], "$MODE": "L", "$PAR": len(names)}
    text |= {"$TOT": len(rows), "$NEXTDATA": (true[1] + 1 + len(supplement)) * has_next}
    text["$BEGINDATA"], text["$ENDDATA"] = text_data(*true) if text_data else true
    if supplement:
        text |= {"$BEGINSTEXT": true[1] + 1, "$ENDSTEXT": true[1] + len(supplement)}
    for n, (name, own_kind, n_bits) in enumerate(zip(names, kinds, bits, strict=True), 1):
        text |= {f"$P{n}N": name, f"$P{n}B": n_bits, f"$P{n}E": "0,0"}
        text[f"$P{n}R"] = 2**n_bits if own_kind == "I" else 262144
        text[f"$P{n}DATATYPE"] = own_kind if own_kind != kinds[0] else None
    text |= keywords or {}
    tokens = [str(t) for pair in text.items() if pair[1] is not None for t in pair]
    segment = ("/" + "".join(token.replace("/", "//") + "/" for token in tokens)).encode()
    offsets = (58, 57 + len(segment), *(header_data(*true) if header_data else true), 0, 0)
    header = f"FCS{version}    " + "".join(f"{offset:>8}" for offset in offsets)
    return (header.encode() + segment).ljust(DATA_START) + data + supplement


def open_content(directory, content, name="sample.fcs", **options):
    """Return the only reader of a file with that content."""
    (directory / name).write_bytes(content)
    (reader,) = open_fcs(directory / name, **options)
    return reader


def read_values(reader, names=None):
    names = names or [column.name for column in reader.schema]
    return reader.read_matrix(0, reader.n_rows, names)


def simulate_fluorescence(n_rows, n_channels, seed=0):
    """Return noise about zero, with one bright channel in each row."""
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 30, (n_rows, n_channels))
    values[np.arange(n_rows), rng.integers(n_channels, size=n_rows)] += 20_000
    return values.astype(np.float32)
