"""What ranks tell the process that watches them. A line that has been written survives its writer's death."""

import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.touch()

    def write(self, event: str, **fields: Any) -> None:
        with self._path.open("ab", buffering=0) as file:
            file.write(json.dumps({"event": event, **fields}).encode() + b"\n")

    def read(self, *events: str) -> list[dict[str, Any]]:
        whole_lines = self._path.read_bytes().split(b"\n")[:-1]
        return [entry for entry in map(json.loads, whole_lines) if entry["event"] in events]
