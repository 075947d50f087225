"""transformers in float32, driven as run_faster_whisper.py is. It runs in vinotap's environment."""

import json
import os
import sys

import numpy as np
from scipy.io import wavfile

from tests.support.whisper_reference import reference_transcript

print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    samples = wavfile.read(json.loads(line)["file"])[1] / np.float32(32768)
    print(json.dumps(reference_transcript(samples, sys.argv[1], int(sys.argv[2]))), flush=True)
