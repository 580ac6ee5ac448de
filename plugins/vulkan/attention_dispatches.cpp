// Attention of every kind, and the indexer. Causal attention in decode at a short context is one
// dispatch; any other stores its keys first, and a split context is merged afterwards.
#include <bit>

#include "attention_shape.hpp"
#include "dispatches.hpp"

namespace backplane::vulkan {
namespace {

// Up to here, going through the tiles in turn is faster than another dispatch.
constexpr uint32_t kLongestUnsplitContext = 2 * kRowThreads;

// attend_single.comp reads a cached head once for each query, which costs nothing only while a
// large GPU runs all its workgroups at once.
constexpr uint32_t kMostSingleWorkgroups = 128;

// Half as many measure 5% slower in a small model's decode, and twice as many no faster.
constexpr uint32_t kMostSingleThreads = 512;

// With chosen blocks a workgroup has one token. Fewer heads than this leave its matrices too empty.
constexpr uint32_t kLeastTileGroup = 4;

ShaderVariant attention_variant(std::string_view name, const AttentionShape &shape,
                                uint32_t queries, uint32_t threads = kRowThreads,
                                uint32_t query_pairs = 0, uint32_t key_pairs = 0) {
    return {name,
            {shape.head_size, queries, shape.type == BP_TYPE_Q8_0, shape.head_count,
             shape.group_size, threads, static_cast<uint32_t>(shape.kind), query_pairs, key_pairs,
             shape.rotated_size, shape.block_size, shape.chosen_blocks}};
}

class AttentionRecorder {
public:
    AttentionRecorder(const Assembly &assembly, const plugin::FusedAttention &fused)
        : node_(fused.attention), shape_(assembly.graph, node_),
          cache_(node_.cache != BP_NONE ? assembly.caches[node_.cache] : nullptr),
          sinks_(assembly.vector(node_.weights[0])),
          query_rope_(fused.query_rope ? assembly.rope(*fused.query_rope) : Rope{}),
          key_rope_(fused.key_rope ? assembly.rope(*fused.key_rope) : Rope{}),
          given_(assembly.given), has_matrices_(assembly.hardware.path == Path::kMatrix),
          single_threads_(std::min(kMostSingleThreads,
                                   assembly.hardware.widest_workgroup(kSingleSharedBytes))) {}

    // A step in which no token sees ahead, or has blocks to leave out, is causal attention.
    void operator()(const Frame &frame) const {
        const bool is_causal =
            (is(AttentionKind::kAhead) && frame.data.longest_run == 1) ||
            (is(AttentionKind::kBlocks) &&
             frame.data.longest_context / shape_.block_size <= shape_.chosen_blocks);
        if (is_causal) {
            AttentionRecorder causal = *this;
            causal.shape_.kind = AttentionKind::kCausal;
            causal.record(frame);
        } else {
            record(frame);
        }
    }

private:
    struct Pass {
        std::string_view shader;
        uint32_t queries;     // of a workgroup
        bool takes_sequences; // as its runs
    };

    bool is(AttentionKind kind) const { return shape_.kind == kind; }
    uint32_t query_heads() const { return shape_.head_count * shape_.group_size; }

    void record(const Frame &frame) const {
        const StepData &data = frame.data;
        AttentionArguments arguments = arguments_for(frame);
        if (arguments.keys != 0 && (data.longest_run > 1 || !is(AttentionKind::kCausal))) {
            frame.flight.dispatch(variant("store_keys"), {shape_.head_count, data.run_count, 1},
                                  arguments);
            frame.flight.barrier();
            arguments.keys = 0;
        }
        if (const uint32_t splits = single_splits(frame)) {
            arguments.split_count = splits;
            frame.flight.dispatch(variant("attend_single", 1, single_threads_),
                                  {query_heads() * data.longest_run, data.run_count, splits},
                                  arguments);
        } else {
            attend(frame, pass_for(frame), arguments);
        }
        if (arguments.split_count > 1) {
            frame.flight.barrier();
            frame.flight.dispatch(variant("merge_splits"),
                                  {query_heads(), frame.step.token_count, 1}, arguments);
        }
        frame.flight.count_work(uint64_t{2} * frame.step.token_count * longest_view(frame) *
                                frame.width(node_.output));
    }

    // Returns the most positions that a token of the step attends to, but for those that it sees
    // ahead.
    uint32_t longest_view(const Frame &frame) const {
        const uint64_t window = shape_.window != 0 ? shape_.window : UINT32_MAX;
        if (is(AttentionKind::kEncoder)) {
            return std::min<uint64_t>(frame.data.longest_sequence, 2 * window - 1);
        }
        return std::min<uint64_t>(frame.data.longest_context,
                                  is(AttentionKind::kBlocks)
                                      ? (shape_.chosen_blocks + 1) * shape_.block_size - 1
                                      : window);
    }

    // 0 where attend_single.comp does not suit the step.
    uint32_t single_splits(const Frame &frame) const {
        const uint32_t splits = divide_up(longest_view(frame), kSingleSpan);
        const uint64_t queries = uint64_t{frame.step.token_count} * query_heads();
        const bool suits = !is(AttentionKind::kAhead) && !is(AttentionKind::kEncoder) &&
                           single_threads_ >= kSingleSpan && splits <= kMostSplits &&
                           frame.data.longest_sequence <= kMostHandedTokens &&
                           queries * splits <= kMostSingleWorkgroups;
        return suits ? splits : 0;
    }

    // Tiles hand nothing over. Latent and encoder attention never do, so they take tiles as soon as
    // a sequence fills one subgroup's matrix.
    Pass pass_for(const Frame &frame) const {
        const uint32_t longest = frame.data.longest_sequence;
        const bool fills_matrix = longest * shape_.group_size >= kLatentTileQueries;
        if (has_matrices_ && is(AttentionKind::kLatent) && fills_matrix) {
            return {"attend_tiles", kLatentTileQueries, true};
        }
        const bool suits_tiles =
            is(AttentionKind::kEncoder)
                ? fills_matrix
                : !is(AttentionKind::kLatent) && longest > kMostHandedTokens &&
                      (!is(AttentionKind::kBlocks) || shape_.group_size >= kLeastTileGroup);
        if (has_matrices_ && shape_.head_size <= kLargestTileHead && suits_tiles) {
            return {"attend_tiles", kTileQueries, !is(AttentionKind::kBlocks)};
        }
        const uint32_t tokens = is(AttentionKind::kBlocks) ? 1 : frame.data.longest_run;
        const bool are_few = tokens * shape_.group_size <= kMostQueries / 2;
        return {"attend", are_few ? kMostQueries / 2 : kMostQueries, is(AttentionKind::kEncoder)};
    }

    // Sets the count of splits.
    void attend(const Frame &frame, const Pass &pass, AttentionArguments &arguments) const {
        const StepData &data = frame.data;
        const uint32_t run_count =
            pass.takes_sequences ? frame.step.sequence_count : data.run_count;
        const uint32_t longest = pass.takes_sequences ? data.longest_sequence : data.longest_run;
        arguments.runs = frame.step_array(pass.takes_sequences ? data.sequences : 0);
        const uint32_t run_workgroups =
            shape_.head_count * (is(AttentionKind::kBlocks)
                                     ? longest * divide_up(shape_.group_size, pass.queries)
                                     : divide_up(longest * shape_.group_size, pass.queries));
        const uint32_t context = longest_view(frame);
        if (context > kLongestUnsplitContext) {
            const uint32_t queries = std::max(frame.step.token_count * query_heads(),
                                              run_workgroups * run_count * kMostQueries);
            arguments.split_count =
                std::clamp(kMostSplitWorkgroups * kMostQueries / queries, 1U,
                           std::min(kMostSplits, divide_up(context, kRowThreads)));
        }
        frame.flight.dispatch(variant(pass.shader, pass.queries),
                              {run_workgroups, run_count, arguments.split_count}, arguments);
    }

    ShaderVariant variant(std::string_view name, uint32_t queries = kMostQueries,
                          uint32_t threads = kRowThreads) const {
        return attention_variant(name, shape_, queries, threads, query_rope_.rotation.pairs,
                                 key_rope_.rotation.pairs);
    }

    AttentionArguments arguments_for(const Frame &frame) const {
        const bool is_latent = is(AttentionKind::kLatent);
        return {.runs = frame.step_array(0),
                .page_table = cache_ ? frame.page_table(*cache_) : 0,
                .queries = frame.value(node_.inputs[0]),
                .keys = frame.value(node_.inputs[1]),
                .values = frame.value(node_.inputs[is_latent ? 3 : 2]),
                .query_angles = query_rope_.angles(frame),
                .key_angles = key_rope_.angles(frame),
                .sinks = sinks_,
                .cache = cache_ ? cache_->address() : frame.workspace() + shape_.partial_bytes(),
                .partials = frame.workspace(),
                .results = frame.value(node_.output),
                .next_operand = frame.operand(given_),
                .extra = frame.value(node_.inputs[is_latent ? 2 : 3]),
                .split_count = 1,
                .window = shape_.window,
                .scale = shape_.scale,
                .soft_cap = shape_.soft_cap,
                .query_rope_scale = query_rope_.rotation.scale,
                .key_rope_scale = key_rope_.rotation.scale};
    }

    bp_node node_;
    AttentionShape shape_;
    const Cache *cache_; // null for an encoder
    Address sinks_;
    Rope query_rope_;
    Rope key_rope_;
    std::optional<Handover> given_;
    bool has_matrices_;
    uint32_t single_threads_;
};

} // namespace

Recorder make_recorder(const Assembly &assembly, const plugin::FusedAttention &fused) {
    return AttentionRecorder(assembly, fused);
}

Recorder make_attention(const Assembly &assembly, const bp_node &node) {
    return AttentionRecorder(assembly, {.attention = node});
}

Recorder make_indexer(const Assembly &assembly, const bp_node &node) {
    return [=, shape = AttentionShape(assembly.graph, node), cache = assembly.caches[node.cache],
            threads = assembly.hardware.wide_workgroup()](const Frame &frame) {
        const StepData &data = frame.data;
        const uint32_t blocks = std::max(1U, data.longest_context / shape.block_size);
        AttentionArguments arguments{.runs = frame.step_array(0),
                                     .page_table = frame.page_table(*cache),
                                     .queries = frame.value(node.inputs[0]),
                                     .keys = frame.value(node.inputs[1]),
                                     .cache = cache->address(),
                                     .partials = frame.workspace(),
                                     .results = frame.value(node.output),
                                     .split_count = blocks};
        frame.flight.dispatch(attention_variant("store_keys", shape, kMostQueries),
                              {1, data.run_count, 1}, arguments);

        const uint32_t tokens = std::bit_ceil(data.longest_run);
        const bool has_choice = blocks > shape.chosen_blocks;
        const auto at_once =
            static_cast<uint32_t>(std::max<size_t>(1, kScoresAtOnce / (size_t{tokens} * blocks)));
        for (uint32_t first = 0; first < data.run_count; first += at_once) {
            const uint32_t runs = std::min(at_once, data.run_count - first);
            arguments.runs = frame.step_array(first * StepData::kRunBytes);
            if (has_choice) {
                frame.flight.barrier();
                frame.flight.dispatch(attention_variant("score_blocks", shape, tokens),
                                      {divide_up(blocks, kRowThreads), runs, 1}, arguments);
                frame.flight.barrier();
            }
            frame.flight.dispatch(attention_variant("choose_blocks", shape, tokens, threads),
                                  {data.longest_run, runs, 1}, arguments);
        }
        frame.flight.count_work(uint64_t{blocks} * frame.step.token_count *
                                frame.width(node.inputs[0]));
    };
}

} // namespace backplane::vulkan
