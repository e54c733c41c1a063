"""What Perfetto needs of a trace, checked in plain Python."""

import gzip
import json
from collections import defaultdict
from pathlib import Path


def read_trace(path):
    """The events, once they have passed every check. Slices gain `start` and `end` in whole ns, and their track's names."""
    raw = Path(path).read_bytes()
    document = json.loads(gzip.decompress(raw) if str(path).endswith(".gz") else raw)
    assert document["displayTimeUnit"] == "ns" and document["otherData"]["version"] == 1
    events = document["traceEvents"]
    processes = {x["pid"]: x["args"]["name"] for x in events if x["name"] == "process_name"}
    threads = {(x["pid"], x["tid"]): x["args"]["name"] for x in events if x["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (x for x in events if x["ph"] != "M"):
        event["process"] = processes[event["pid"]]
        assert event["ts"] >= 0 and abs(event["ts"] * 1000 - round(event["ts"] * 1000)) < 1e-3
        if event["ph"] == "X":
            assert event["dur"] >= 0
            event["thread"] = threads[event["pid"], event["tid"]]
            event["start"] = round(event["ts"] * 1000)
            event["end"] = event["start"] + round(event["dur"] * 1000)
            tracks[event["pid"], event["tid"]].append((event["start"], -event["end"]))
    for spans in tracks.values():
        open_ends = []
        for start, negative_end in sorted(spans):
            while open_ends and open_ends[-1] <= start:
                open_ends.pop()
            assert not open_ends or -negative_end <= open_ends[-1], "slices overlap without nesting"
            open_ends.append(-negative_end)
    return [event for event in events if event["ph"] != "M"]


def op_slices(events):
    return [x for x in events if x.get("cat") in ("matrix", "vector", "dma")]
