// Turns a program's steps into stages of parallel work.
#include "program.h"

#include <memory>

#include "attention.h"
#include "full_attention.h"
#include "linear.h"
#include "rowwise.h"
#include "segment_attention.h"
#include "stages.h"

namespace vinotap {
namespace {

// These records have their twins in steps.py.
enum class Kind : int32_t {
    kLinear,
    kAttention,
    kSegmentAttention,
    kQuantize,
    kAdd,
    kMultiply,
    kSwish,
    kGelu,
    kGeluErf,
    kRmsNorm,
    kLayerNorm,
    kRotate
};
enum class Home : int32_t { kTensor, kScratch, kProgram };

struct Operand {
    int64_t place;  // a tensor's number, the scratch bytes of one row that lie before it, or an offset in the program
    Home home;
    int32_t width;
};

struct Step {
    Operand result, operands[4];
    int64_t cache_offset;  // of this layer in a block, in halves
    Matrix matrix;
    Heads heads;
    Kind kind;
    int32_t size;  // of the runs that are normalized, or how many of a segment's rows attend, if not all
    float epsilon;
};

struct Header {
    int64_t steps, scratch_bytes;  // for each row
    int64_t block_stride;          // in halves
    // With attention, the tensors from here are the cache, and OpenVINO's past_lens, subsequence_begins,
    // block_indices and block_indices_begins. With segments, it is their first rows, and then the number of rows.
    int64_t first_paging_tensor;
};

class Run {
public:
    Run(const uint8_t* program, void* const* tensors, int64_t rows)
        : program_(program),
          header_(load<Header>(program)),
          tensors_(tensors),
          rows_(rows),
          padded_rows_(ceil_div(rows, kTileRows) * kTileRows),
          scratch_(new Floats[ceil_div(header_.scratch_bytes * padded_rows_, sizeof(Floats))]) {}

    void run() {
        const Step *first = reinterpret_cast<const Step*>(program_ + sizeof(Header)), *end = first + header_.steps;
        stages_.reserve(header_.steps + 1);
        for (const Step* step = first; step < end;) {
            if (step->kind == Kind::kLinear) {
                add_linear(*step, step == first || step[-1].kind != Kind::kLinear);
                ++step;
            } else if (step->kind == Kind::kAttention) {
                step->heads.is_paged ? add_attention(*step) : add_full_attention(*step);
                ++step;
            } else if (step->kind == Kind::kSegmentAttention) {
                add_segment_attention(*step++);
            } else {
                const Step* stop = std::find_if(step, end, [](const Step& one) { return one.kind < Kind::kQuantize; });
                stages_.push_back(
                    {int(rows_), [=](int row) { std::for_each(step, stop, [=](auto& one) { apply(one, row); }); }});
                step = stop;
            }
        }
        Team(stages_, threads_).run();
    }

private:
    struct QueryTile {
        int span, head, first, rows;
    };

    template <class T = float>
    T* address(const Operand& operand, int64_t row = 0) const {
        if (operand.home == Home::kProgram) return reinterpret_cast<T*>(const_cast<uint8_t*>(program_) + operand.place);
        void* start = operand.home == Home::kTensor
                          ? tensors_[operand.place]
                          : reinterpret_cast<char*>(scratch_.get()) + operand.place * padded_rows_;
        return static_cast<T*>(start) + row * operand.width;
    }

    void apply(const Step& step, int row) const {
        const Operand &first = step.operands[0], &second = step.operands[1], &third = step.operands[2];
        const float* values = address(first, row);
        if (step.kind == Kind::kQuantize) {
            return quantize(step.matrix, values,
                            first_group(address<Quantized>(step.result), row, step.matrix.groups()));
        }
        float* to = address(step.result, row);
        switch (step.kind) {
            case Kind::kAdd:
                return combine(to, values, first.width, address(second, row), second.width, std::plus<>());
            case Kind::kMultiply:
                return combine(to, values, first.width, address(second, row), second.width, std::multiplies<>());
            case Kind::kSwish:
                return swish(to, values, first.width);
            case Kind::kGelu:
                return gelu(to, values, first.width);
            case Kind::kGeluErf:
                return gelu_erf(to, values, first.width);
            case Kind::kRmsNorm:
                return rms_norm(to, values, first.width, step.size, step.epsilon);
            case Kind::kLayerNorm:
                centre(to, values, first.width, step.size);
                return rms_norm(to, to, first.width, step.size, step.epsilon);
            default:
                return rotate(to, values, first.width, second.width, address(second, row), address(third, row));
        }
    }

    // Products that follow each other read the same quantized rows, so only the first one waits.
    void add_linear(const Step& step, bool waits) {
        const auto work = [this, &step](int panel) {
            const auto* rows = address<Quantized>(step.operands[0]);
            multiply_panel(step.matrix, address<uint8_t>(step.operands[1]), panel, rows, rows_, address(step.result));
        };
        stages_.push_back(
            {step.matrix.panels(), work, waits, address<uint8_t>(step.operands[1]), step.matrix.panel_bytes()});
    }

    void add_attention(const Step& step) {
        const Heads& heads = step.heads;
        int spans = 0;
        while (paging<int32_t>(2)[spans] < rows_) ++spans;
        const auto write = [this, &step](int item) {
            const int head = item % step.heads.keys;
            const Span span = span_of(step, item / step.heads.keys, head);
            remember(step.heads, span, head, address(step.operands[1]), address(step.operands[2]));
        };
        stages_.push_back({spans * heads.keys, write});

        // Tall tiles read the cache less often, and short ones give every thread some work.
        const int height = std::clamp<int64_t>(rows_ * heads.queries / threads_, 1, kQueryRows);
        std::vector<QueryTile> tiles;
        for (int span = 0; span < spans; ++span) {
            const int queries = span_of(step, span, 0).rows * heads.queries / heads.keys;
            for (int head = 0; head < heads.keys; ++head) {
                for (int first = 0; first < queries; first += height) {
                    tiles.push_back({span, head, first, std::min(height, queries - first)});
                }
            }
        }
        const int count = tiles.size();
        auto read = [this, &step, tiles = std::move(tiles)](int item) {
            const QueryTile& tile = tiles[item];
            with_constant<kQueryRows>(tile.rows, [&](auto constant) {
                const Span span = span_of(step, tile.span, tile.head);
                attend<constant>(step.heads, span, tile.head, tile.first, address(step.operands[0]),
                                 address(step.result));
            });
        };
        stages_.push_back({count, std::move(read)});
    }

    void add_full_attention(const Step& step) {
        const int tiles = ceil_div(rows_, kTileRows);
        const auto fill = [this, &step](int head) {
            const int at = head * step.heads.size;
            packed_heads_[head].fill(step.heads, rows_, address(step.operands[1]) + at, address(step.operands[2]) + at);
        };
        const auto read = [this, &step, tiles](int item) {
            const int head = item / tiles, first = item % tiles * kTileRows, at = head * step.heads.size;
            const int count = std::min<int64_t>(kTileRows, rows_ - first);
            packed_heads_[head].attend(address(step.operands[0], first) + at, address(step.result, first) + at, count,
                                       step.result.width);
        };
        packed_heads_.resize(std::max<size_t>(packed_heads_.size(), step.heads.keys));
        stages_.push_back({step.heads.keys, fill});
        stages_.push_back({step.heads.keys * tiles, read});
    }

    // A fourth operand is a bias for each head and each distance from query to key. Distance 0 is in a head's middle.
    void add_segment_attention(const Step& step) {
        const int32_t* begins = paging<int32_t>(0);
        int segments = 0;
        while (begins[segments] < rows_) ++segments;
        const auto work = [this, &step, begins](int item) {
            const Heads& heads = step.heads;
            const int segment = item / heads.keys, head = item % heads.keys, first = begins[segment];
            const auto part = [&](const Operand& operand) { return address(operand, first) + head * heads.size; };
            const int distances = step.operands[3].width / heads.keys;
            const float* bias = distances ? address(step.operands[3]) + head * distances + distances / 2 : nullptr;
            const int length = begins[segment + 1] - first;
            SegmentHead(length, heads.size, step.result.width, part(step.operands[1]), part(step.operands[2]))
                .attend(part(step.operands[0]), step.size ? step.size : length, heads.scale, bias, part(step.result));
        };
        stages_.push_back({segments * step.heads.keys, work});
    }

    template <class T>
    T* paging(int index) const {
        return static_cast<T*>(tensors_[header_.first_paging_tensor + index]);
    }

    Span span_of(const Step& step, int index, int head) const {
        const int32_t *begins = paging<int32_t>(2) + index, *blocks = paging<int32_t>(3) + paging<int32_t>(4)[index];
        Half* cache = paging<Half>(0) + step.cache_offset + head * 2 * kBlock * step.heads.size;
        return {begins[0], begins[1] - begins[0], paging<int32_t>(1)[index], blocks, cache, header_.block_stride};
    }

    const uint8_t* program_;
    const Header header_;
    void* const* tensors_;
    const int64_t rows_, padded_rows_;
    const std::unique_ptr<Floats[]> scratch_;
    const int threads_ = tbb::this_task_arena::max_concurrency();  // OpenVINO's own, when it is the caller
    std::vector<Stage> stages_;
    std::vector<PackedHead> packed_heads_;
};

}  // namespace
}  // namespace vinotap

void vinotap_run(const uint8_t* program, void* const* tensors, int64_t rows) {
    if (rows) vinotap::Run(program, tensors, rows).run();
}

EXPORTED int64_t vinotap_packed_bytes(const vinotap::Matrix* matrix) {
    return matrix->panels() * matrix->panel_bytes();
}

EXPORTED void vinotap_pack(const vinotap::Matrix* matrix, const vinotap::Compressed* source, uint8_t* to) {
    vinotap::pack(*matrix, *source, to);
}
