// A program is a header, a list of steps and then their weights, in one block of memory. steps.py writes it.
#pragma once

#include <cstdint>

#define EXPORTED extern "C" __attribute__((visibility("default")))

// `tensors` has the address of each input and then of each output. They have `rows` rows.
EXPORTED void vinotap_run(const uint8_t* program, void* const* tensors, int64_t rows);
