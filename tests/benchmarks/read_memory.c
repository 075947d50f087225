// Reads memory as fast as one core can, for bandwidth.py.
#include <stddef.h>
#include <stdint.h>

#define LINE 64

// A core fetches whole cache lines, so one load from each is enough, and arithmetic cannot be the limit.
// The bytes are read as `streams` equal runs side by side, each prefetched `ahead` bytes on, if that is not 0.
uint64_t read_memory(const uint8_t *bytes, size_t count, size_t streams, size_t ahead) {
    const size_t length = count / streams / LINE * LINE;
    uint64_t sum = 0;
    for (size_t at = 0; at < length; at += LINE) {
        for (size_t stream = 0; stream < streams; stream++) {
            const uint8_t *line = bytes + stream * length + at;
            if (ahead) __builtin_prefetch(line + ahead);
            sum += *line;
        }
    }
    return sum;
}
