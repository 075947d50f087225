"""The contenders for one model, weight format and instruction set. Each is loaded when first needed, and only once."""

import re
from contextlib import ExitStack
from functools import cached_property

from tests.benchmarks.contenders import Gateway, Peer, gguf, prepared, short_name
from tests.benchmarks.llama_bench import LlamaBench
from tests.benchmarks.race import DRAFTING, LLAMA_CPP, OURS, warmed_up
from tests.benchmarks.report import note, section
from tests.support.models import TEXT_MODEL
from tests.support.servers import Server
from vinotap_service.models.store.preparation import weight_bytes

DRAFT_MODEL = TEXT_MODEL
GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_K_M"}
ISA_LIMITS = {"native": {}, "avx2": {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}}
ON_OPENVINO = f"{OURS} on OpenVINO's kernels"

_PLAIN = ("--speculation", "false")
_CALIBRATED = ("--int4-method", "gptq")  # as in a fresh cache; `auto` would take the quick weights that tests leave


def heading(model, weights, isa="native"):
    return f"{short_name(model)} {weights} beside {GGUF_KINDS[weights]}{'' if isa == 'native' else ', AVX2'}"


class Field(ExitStack):
    def __init__(self, model, weights, isa="native", llama_benches=()):
        """`llama_benches` has a name and a command for each further peer."""
        super().__init__()
        self.model, self.weights, self.isa, self._commands = model, weights, isa, dict(llama_benches)
        self.heading = heading(model, weights, isa)
        self._instructions = {}

    @cached_property
    def weight_bytes(self):
        return weight_bytes(prepared(self.model, "--weights", self.weights, *_CALIBRATED))

    @cached_property
    def gguf_file(self):
        return gguf(self.model, GGUF_KINDS[self.weights])

    @cached_property
    def plain(self):
        return self._serve(OURS, *_PLAIN, context=4352)

    @cached_property
    def drafting(self):
        prepared(DRAFT_MODEL, "--weights", "int4", *_CALIBRATED)
        return self._serve(DRAFTING, "--draft-model", DRAFT_MODEL)

    @cached_property
    def on_openvino(self):
        return self._serve(ON_OPENVINO, *_PLAIN, "--kernels", "openvino")

    @cached_property
    def llama_cpp(self):
        peer = self.enter_context(Peer("llama_cpp", self.gguf_file, gguf(DRAFT_MODEL, "Q8_0"), isa=self.isa))
        return warmed_up(self._admit(LLAMA_CPP, peer))

    @cached_property
    def llama_benches(self):
        return {name: self._admit(name, LlamaBench(one, self.gguf_file)) for name, one in self._commands.items()}

    @property
    def peers(self):
        return {LLAMA_CPP: self.llama_cpp, **self.llama_benches}

    def show_instructions(self):
        if self._instructions:
            section(f"{self.heading}: instructions")
            for name, text in self._instructions.items():
                note(name, text)
            note("limits on vinotap", " ".join(map("=".join, ISA_LIMITS[self.isa].items())) or "none")

    def _serve(self, name, *flags, context=1024):
        """The context sets the size of the KV cache. Three servers with the default would take gigabytes more."""
        assert self.weight_bytes  # converts the model, which can take longer than a server is given to start
        flags = "--weights", self.weights, "--max-context", context, *flags
        server = self.enter_context(Server(self.model, *flags, **ISA_LIMITS[self.isa]))
        return warmed_up(self._admit(name, Gateway(server)))

    def _admit(self, name, contender):
        used = self._instructions[name] = contender.instructions
        wider = re.search("avx512|vnni|amx", used, re.IGNORECASE)
        assert self.isa == "native" or not wider, f"{name} is not limited to AVX2: {used}"
        return contender
