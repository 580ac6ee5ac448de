// Attention both ways. A task is one query head for a block of tokens of one sequence.
#include <algorithm>

#include "phase.hpp"

namespace backplane::cpu {
namespace {

class EncoderAttentionPhase : public Phase {
public:
    EncoderAttentionPhase(const Assembly &assembly, const bp_node &node)
        : session_(assembly.session), node_(node), head_size_(node.parameters.encoder.head_size),
          head_count_(assembly.width(node.output) / head_size_),
          group_size_(assembly.width(node.output) / assembly.width(node.inputs[1])) {
        session_.reserve_worker_scratch(lane_scratch_bytes(kMaxLaneQueries, head_size_));
    }

    void prepare(const Frame &frame) override {
        blocks_.clear();
        for (const TokenRange sequence : token_ranges(frame.step)) {
            const uint32_t length = equal_block_tokens(sequence.count, kMaxLaneQueries, 16);
            for (uint32_t first = 0; first < sequence.count; first += length) {
                blocks_.push_back({sequence, first, std::min(length, sequence.count - first)});
            }
        }
    }

    // The blocks of a head follow each other. So every worker has some of each text, however their
    // lengths differ, and a long text's keys stay in its cache.
    void run(const Frame &frame, Worker &worker) override {
        worker.share(head_count_ * blocks_.size(), [&](size_t task) {
            const Block &block = blocks_[task % blocks_.size()];
            const size_t head = task / blocks_.size();
            const auto rows_of = [&](uint32_t value, uint32_t token, size_t own_head) {
                const Matrix &matrix = frame.values[value];
                return StridedRows{matrix.row(token) + own_head * head_size_, matrix.width};
            };
            const uint32_t first_token = block.sequence.first + block.first;
            session_.kernels.attend_both_ways(
                {.queries = rows_of(node_.inputs[0], first_token, head),
                 .keys = rows_of(node_.inputs[1], block.sequence.first, head / group_size_),
                 .values = rows_of(node_.inputs[2], block.sequence.first, head / group_size_),
                 .out = frame.values[node_.output].row(first_token) + head * head_size_,
                 .head_size = head_size_,
                 .length = block.sequence.count,
                 .first = block.first,
                 .count = block.count,
                 .window = node_.parameters.encoder.window,
                 .scale = node_.parameters.encoder.scale,
                 .scratch = session_.worker_scratch[worker.index()].data<float>()});
        });
    }

private:
    struct Block {
        TokenRange sequence;
        uint32_t first; // within the sequence
        uint32_t count;
    };

    Session &session_;
    bp_node node_;
    uint32_t head_size_;
    uint32_t head_count_;
    uint32_t group_size_; // query heads for each head of keys
    std::vector<Block> blocks_;
};

} // namespace

std::unique_ptr<Phase> make_encoder_phase(Assembly &assembly, const bp_node &node) {
    return std::make_unique<EncoderAttentionPhase>(assembly, node);
}

} // namespace backplane::cpu
