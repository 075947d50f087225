"""optimum-intel's `generate` at its defaults, which takes prompts one by one. It runs in vinotap's environment."""

import base64
import io
import sys
from types import SimpleNamespace

sys.modules["openvino_telemetry"] = None

import torch  # noqa: E402
from optimum.intel import OVModelForCausalLM, OVModelForVisualCausalLM  # noqa: E402
from PIL import Image  # noqa: E402
from transformers import AutoConfig, AutoProcessor  # noqa: E402
from wire import serve  # noqa: E402

folder = sys.argv[1]
sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
model = (OVModelForVisualCausalLM if sees else OVModelForCausalLM).from_pretrained(folder)
processor = AutoProcessor.from_pretrained(folder)


def inputs_of(prompt):
    if not sees:
        return {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.long)}
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt["question"]}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=Image.open(io.BytesIO(base64.b64decode(prompt["picture"]))), return_tensors="pt")


def generate(prompts, new_tokens, on_token):
    # The streamer is shown the prompt first, which has two axes.
    streamer = SimpleNamespace(put=lambda tokens: tokens.ndim == 1 and on_token(), end=lambda: None)
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "do_sample": False, "streamer": streamer}
    return [
        model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :] for inputs in map(inputs_of, prompts)
    ]


serve(generate)
