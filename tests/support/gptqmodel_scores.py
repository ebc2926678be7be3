"""Runs in gptqmodel's own environment: writes each folder's logprobs of a prompt into it."""

import json
import sys
from pathlib import Path

import torch
from gptqmodel import GPTQModel

ids = torch.tensor(json.loads(sys.argv[1]))
for folder in sys.argv[2:]:
    model = GPTQModel.load(folder, device="cpu", backend="torch", dtype=torch.float16)
    with torch.no_grad():
        logits = model(ids[None]).logits[0, :-1].float()
    scores = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    Path(folder, "scores.json").write_text(json.dumps(scores.tolist()))
