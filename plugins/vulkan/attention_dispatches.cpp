// An attention phase. In decode at a short context it is one dispatch; a step in which a sequence
// has several tokens stores them first, and a split context is merged afterwards.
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

class AttentionRecorder {
public:
    AttentionRecorder(const Assembly &assembly, const plugin::FusedAttention &fused)
        : node_(fused.attention), cache_(*assembly.caches[node_.cache]),
          sinks_(assembly.vector(node_.weights[0])),
          query_rope_(fused.query_rope ? assembly.rope(*fused.query_rope) : Rope{}),
          key_rope_(fused.key_rope ? assembly.rope(*fused.key_rope) : Rope{}),
          group_size_(bp_graph_value(&assembly.graph, node_.output)->width /
                      cache_.info().head_size / cache_.info().head_count),
          given_(assembly.given), has_tiles_(assembly.hardware.path == Path::kMatrix &&
                                             cache_.info().head_size <= kLargestTileHead),
          single_threads_(std::min(kMostSingleThreads,
                                   assembly.hardware.widest_workgroup(kSingleSharedBytes))) {}

    void operator()(const Frame &frame) const {
        const StepData &data = frame.data;
        const uint32_t head_count = cache_.info().head_count;
        AttentionArguments arguments = arguments_for(frame);
        if (arguments.keys != 0 && data.longest_run > 1) {
            frame.flight.dispatch(variant("store_keys"), {head_count, data.run_count, 1},
                                  arguments);
            frame.flight.barrier();
            arguments.keys = 0;
        }
        if (const uint32_t splits = single_splits(frame)) {
            arguments.split_count = splits;
            frame.flight.dispatch(
                variant("attend_single", 1, single_threads_),
                {head_count * group_size_ * data.longest_run, data.run_count, splits}, arguments);
        } else if (has_tiles_ && data.longest_sequence > kMostHandedTokens) {
            arguments.runs = frame.step_array(data.sequences);
            attend(frame,
                   {"attend_tiles", kTileQueries, frame.step.sequence_count, data.longest_sequence},
                   arguments);
        } else {
            const bool are_few = data.longest_run * group_size_ <= kMostQueries / 2;
            attend(frame,
                   {"attend", are_few ? kMostQueries / 2 : kMostQueries, data.run_count,
                    data.longest_run},
                   arguments);
        }
        if (arguments.split_count > 1) {
            frame.flight.barrier();
            frame.flight.dispatch(variant("merge_splits"),
                                  {head_count * group_size_, frame.step.token_count, 1}, arguments);
        }
        frame.flight.count_work(uint64_t{2} * frame.step.token_count * longest_view(frame) *
                                frame.width(node_.output));
    }

private:
    struct Pass {
        std::string_view shader;
        uint32_t queries; // of a workgroup
        uint32_t run_count;
        uint32_t longest_run;
    };

    // The most positions that a token of the step attends to.
    uint32_t longest_view(const Frame &frame) const {
        const uint32_t window = node_.parameters.attention.window;
        return std::min(frame.data.longest_context, window != 0 ? window : UINT32_MAX);
    }

    // 0 where attend_single.comp does not suit the step.
    uint32_t single_splits(const Frame &frame) const {
        const uint32_t splits = divide_up(longest_view(frame), kSingleSpan);
        const uint64_t queries =
            uint64_t{frame.step.token_count} * cache_.info().head_count * group_size_;
        const bool suits = single_threads_ >= kSingleSpan && splits <= kMostSplits &&
                           frame.data.longest_sequence <= kMostHandedTokens &&
                           queries * splits <= kMostSingleWorkgroups;
        return suits ? splits : 0;
    }

    // Sets the count of splits.
    void attend(const Frame &frame, const Pass &pass, AttentionArguments &arguments) const {
        const uint32_t head_count = cache_.info().head_count;
        const uint32_t run_workgroups =
            head_count * divide_up(pass.longest_run * group_size_, pass.queries);
        const uint32_t context = longest_view(frame);
        if (context > kLongestUnsplitContext) {
            const uint32_t queries = std::max(frame.step.token_count * head_count * group_size_,
                                              run_workgroups * pass.run_count * kMostQueries);
            arguments.split_count =
                std::clamp(kMostSplitWorkgroups * kMostQueries / queries, 1U,
                           std::min(kMostSplits, divide_up(context, kRowThreads)));
        }
        frame.flight.dispatch(variant(pass.shader, pass.queries),
                              {run_workgroups, pass.run_count, arguments.split_count}, arguments);
    }

    ShaderVariant variant(std::string_view name, uint32_t queries = kMostQueries,
                          uint32_t threads = kRowThreads) const {
        const bp_cache_info &info = cache_.info();
        return {name,
                {info.head_size, queries, info.type == BP_TYPE_Q8_0, info.head_count, group_size_,
                 threads}};
    }

    AttentionArguments arguments_for(const Frame &frame) const {
        return {.runs = frame.step_array(0),
                .page_table = frame.page_table(cache_),
                .queries = frame.value(node_.inputs[0]),
                .keys = frame.value(node_.inputs[1]),
                .values = frame.value(node_.inputs[2]),
                .query_angles = query_rope_.angles(frame),
                .key_angles = key_rope_.angles(frame),
                .sinks = sinks_,
                .cache = cache_.address(),
                .partials = frame.workspace(),
                .results = frame.value(node_.output),
                .next_operand = frame.operand(given_),
                .split_count = 1,
                .window = node_.parameters.attention.window,
                .scale = node_.parameters.attention.scale,
                .soft_cap = node_.parameters.attention.soft_cap,
                .query_rotation = query_rope_.rotation,
                .key_rotation = key_rope_.rotation};
    }

    bp_node node_;
    const Cache &cache_;
    Address sinks_;
    Rope query_rope_;
    Rope key_rope_;
    uint32_t group_size_; // query heads for each cached head
    std::optional<Handover> given_;
    bool has_tiles_;
    uint32_t single_threads_;
};

} // namespace

Recorder make_recorder(const Assembly &assembly, const plugin::FusedAttention &fused) {
    return AttentionRecorder(assembly, fused);
}

} // namespace backplane::vulkan
