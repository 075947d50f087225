"""OpenVINO GenAI's continuous batching, with its prefix cache on and otherwise at its defaults."""

import itertools
import sys

sys.modules["openvino_telemetry"] = None

import numpy as np  # noqa: E402
import openvino  # noqa: E402
import openvino_genai as genai  # noqa: E402
from wire import serve  # noqa: E402

scheduling = genai.SchedulerConfig()
scheduling.enable_prefix_caching, scheduling.cache_size = True, 1
pipeline = genai.ContinuousBatchingPipeline(sys.argv[1], scheduling, "CPU")
ids = itertools.count()


def generate(prompts, new_tokens, on_token):
    config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
    handles = [pipeline.add_request(next(ids), openvino.Tensor(np.array([prompt])), config) for prompt in prompts]
    while pipeline.has_non_finished_requests():
        pipeline.step()
        if handles[0].can_read():
            on_token()
    return [handle.read_all()[0].generated_ids for handle in handles]


serve(generate)
