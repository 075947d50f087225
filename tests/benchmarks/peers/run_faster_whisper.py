"""faster-whisper in int8. Each line of input names a recording, and each line of output is its transcript."""

import json
import os
import sys

from faster_whisper import WhisperModel

model = WhisperModel(sys.argv[1], device="cpu", compute_type="int8", cpu_threads=int(sys.argv[2]))
print(json.dumps({"pid": os.getpid()}), flush=True)
for line in sys.stdin:
    # As vinotap decodes. Its defaults, 5 beams and each window prompted with the last, are slower.
    options = {"beam_size": 1, "best_of": 1, "condition_on_previous_text": False}
    segments, _ = model.transcribe(json.loads(line)["file"], language="en", **options)
    print(json.dumps("".join(segment.text for segment in segments)), flush=True)
