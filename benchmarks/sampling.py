"""trueup's side of the sampling job. No command samples a fixed number of tokens, so it calls the sampler."""

import json
import sys
import time
from pathlib import Path

import numpy as np

from trueup.stages.engine.generation.sampler import Request, Sampler
from trueup.stages.engine.modeling.loading import load_policy
from trueup.stages.engine.runtime.device import pick_device
from trueup.stages.engine.runtime.hub import model_folder

if __name__ == "__main__":
    job = json.loads(sys.argv[2])
    sampler = Sampler(load_policy(model_folder(job["model"]), pick_device("auto"), "auto"))
    sampler.network.codec.stop_tokens = set()
    lines = Path(job["tokens"]).read_text(encoding="utf-8").splitlines()
    prompts = [np.array(json.loads(line)["input_ids"], np.int32) for line in lines]
    for _ in ("warm-up", "timed"):
        started = time.perf_counter()
        sampler.generate([Request(ids, job["new_tokens"], seed=number) for number, ids in enumerate(prompts)])
    print(json.dumps({"seconds": time.perf_counter() - started}))
