// Runs stages of work one after another, on threads that are started once for all of them.
#pragma once

#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>

#include <atomic>
#include <functional>
#include <thread>
#include <vector>

#include "simd.h"

namespace vinotap {

struct Stage {
    int items;
    std::function<void(int)> work;
    bool waits = true;               // for all stages before it
    const uint8_t* reads = nullptr;  // where the items' weights are, if they have any
    int64_t item_bytes = 0;
};

// Each thread has its own range of a stage's items, so it reads one stream, and then helps with the others' ranges.
// It waits only for items that are being worked on. So all gets done even if the pool sends fewer threads.
class Team {
public:
    Team(const std::vector<Stage>& stages, int threads)
        : stages_(stages), threads_(threads), taken_(stages.size() * threads) {}

    void run() {
        tbb::parallel_for(0, threads_, [this](int thread) { work(thread); }, tbb::static_partitioner());
    }

private:
    struct alignas(kCacheLine) Counter {
        std::atomic<int> value{0};
    };

    static constexpr int kSpinsBeforeYielding = 2000, kWarmedBytes = 32 * 1024;

    // An exception would leave the other threads waiting for ever, so it ends the process.
    void work(int thread) noexcept {
        for (int index = 0, before = 0; index < int(stages_.size()); before += stages_[index++].items) {
            const Stage& stage = stages_[index];
            if (stage.waits) wait(before, stage, thread);
            int finished = 0;
            for (int turn = 0; turn < threads_; ++turn) {
                const int owner = (thread + turn) % threads_;
                const int first = first_item(stage, owner), count = first_item(stage, owner + 1) - first;
                std::atomic<int>& taken = taken_[index * threads_ + owner].value;
                for (int item; taken.load(std::memory_order_relaxed) < count && (item = taken++) < count; ++finished) {
                    stage.work(first + item);
                }
            }
            if (finished) done_.value.fetch_add(finished, std::memory_order_release);
        }
    }

    // Meanwhile it fetches the first weights that it will need.
    void wait(int items, const Stage& next, int thread) const {
        const uint8_t* weights = next.reads + first_item(next, thread) * next.item_bytes;
        int warmed = next.reads ? 0 : kWarmedBytes;
        for (int spins = 0; done_.value.load(std::memory_order_acquire) < items; ++spins) {
            if (warmed < kWarmedBytes) {
                for (int line = 0; line < 8; ++line, warmed += kCacheLine)
                    __builtin_prefetch(weights + warmed, 0, kToSecondLevel);
            } else if (spins < kSpinsBeforeYielding) {
                _mm_pause();
            } else {
                std::this_thread::yield();
            }
        }
    }

    int first_item(const Stage& stage, int thread) const { return ceil_div(int64_t(stage.items) * thread, threads_); }

    const std::vector<Stage>& stages_;
    const int threads_;
    std::vector<Counter> taken_;
    Counter done_;
};

}  // namespace vinotap
