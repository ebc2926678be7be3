"""The example of docs/rag.md, with its real models."""

import re
import subprocess
import sys

from support.server import ROOT, Server

NOTES = {
    "garden.md": "Tomatoes need six hours of sun.\n\nWater the roses at night in summer.",
    "travel/Boats.TXT": "The day ferry has a café.\n\nThe night ferry leaves at 23:40 from pier 6.",
    "travel/trains.txt": "The night train has sleeping cars.\n\n" + "Tickets are sold here. " * 200,
}


def test_it_indexes_retrieves_reranks_and_answers(tmp_path):
    page = (ROOT / "docs/rag.md").read_text()
    for language, name in (("yaml", "rag.yaml"), ("python", "rag.py")):
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "notes/travel").mkdir(parents=True)
    for name, text in NOTES.items():
        (tmp_path / "notes" / name).write_text(text, "utf-8-sig", newline="\r\n")
    with Server.serve(None, "--config=rag.yaml", cwd=tmp_path) as server:
        question = "When does the night ferry leave?"
        command = [sys.executable, "rag.py", "notes/", question, server.address]
        answer, _, sources = subprocess.check_output(command, cwd=tmp_path, text=True).partition(
            "\nSources: "
        )
    assert "23:40" in answer and sources.startswith("Boats.TXT")
