// An attention phase. Where each sequence has one token it is one kernel. Otherwise one kernel
// stores the keys and values, and each sequence then takes decode or prefill attention.
#include "launches.hpp"

namespace backplane::cuda {
namespace {

class AttentionLaunch {
public:
    AttentionLaunch(Assembly &assembly, const plugin::FusedAttention &fused)
        : node_(fused.attention), max_pages_(assembly.graph.max_pages),
          query_rope_(fused.query_rope ? make_rope(assembly, *fused.query_rope) : Rope{}),
          key_rope_(fused.key_rope ? make_rope(assembly, *fused.key_rope) : Rope{}) {
        const Cache &cache = *assembly.caches[node_.cache];
        const bp_cache_info &info = cache.info();
        const uint32_t query_width = assembly.plan.values[node_.output].shape.width;
        fixed_ = {.sinks = assembly.vector(node_.weights[0]),
                  .cache = cache.pages(),
                  .is_quantized = info.type == BP_TYPE_Q8_0,
                  .page_table = info.page_table,
                  .head_count = info.head_count,
                  .head_size = info.head_size,
                  .padded_size = Cache::padded_size(info),
                  .group_size = query_width / info.head_size / info.head_count,
                  .scale = node_.parameters.attention.scale,
                  .soft_cap = node_.parameters.attention.soft_cap,
                  .window = node_.parameters.attention.window};
        for (size_t i = 0; i < std::size(fused.head_norms); ++i) {
            if (const std::optional<bp_node> &norm = fused.head_norms[i]) {
                fixed_.norms[i] = {assembly.vector(norm->weights[0]),
                                   norm->parameters.norm.epsilon};
                normalizers_[i] = make_normalizer(assembly, norm);
            }
        }
        head_groups_ = decode_head_groups(info, query_width);

        const std::string size = std::to_string(fixed_.padded_size);
        const std::string form = (fixed_.is_quantized ? "quantized_" : "") + size;
        decode_ = assembly.kernel("attention_decode", "attention_decode_" + form);
        if (fixed_.padded_size <= kLargestBatchedHead) {
            batched_ = assembly.kernel("attention_decode", "attention_batched_" + form);
        }
        prefill_ = assembly.kernel("attention_prefill", "attention_prefill_" + size);
        store_ = assembly.kernel("cache", "store_keys");
        widen_ = assembly.kernel("cache", "widen_pages");
    }

    void operator()(const Frame &frame) const {
        AttentionArguments arguments = fixed_;
        arguments.step = frame.step;
        arguments.queries = frame.floats(node_.inputs[0]);
        arguments.keys = frame.floats(node_.inputs[1]);
        arguments.values = frame.floats(node_.inputs[2]);
        arguments.query_rotation = query_rope_.in(frame);
        arguments.key_rotation = key_rope_.in(frame);
        arguments.out = frame.value(node_.output);
        if (frame.longest_sequence == 1) {
            decode(frame, arguments, frame.token_count);
            return;
        }
        normalize_heads(frame, arguments);
        if (arguments.keys) {
            frame.session.launch(store_,
                                 {{divide_up(frame.token_count, 8U),
                                   fixed_.head_count * fixed_.padded_size / kWarpSize, 1},
                                  8 * kWarpSize},
                                 arguments);
            arguments.keys = nullptr;
        }
        if (frame.decoded_count > 0) {
            arguments.decoded_tokens = frame.step.decoded_tokens;
            decode(frame, arguments, frame.decoded_count);
        }
        if (frame.run_count > 0) {
            prefill(frame, arguments);
        }
    }

private:
    void decode(const Frame &frame, AttentionArguments &arguments, uint32_t tokens) const {
        arguments.partials = frame.workspace<float>();
        arguments.arrivals = frame.counters;
        const uint32_t multiprocessors = frame.session.card().multiprocessors();
        if (batched_.function && tokens * head_groups_ > 2 * multiprocessors) {
            frame.session.launch(batched_,
                                 {{tokens, head_groups_, 1}, kBatchedAttentionWarps * kWarpSize},
                                 arguments);
            return;
        }
        const uint32_t splits = decode_splits(tokens * head_groups_, max_pages_, multiprocessors);
        frame.session.launch(decode_, {{tokens, head_groups_, splits}, kAttentionWarps * kWarpSize},
                             arguments);
    }

    void normalize_heads(const Frame &frame, AttentionArguments &arguments) const {
        auto *normalized = frame.scratch<float>(frame.plan.normalized_offset);
        const float **inputs[] = {&arguments.queries, &arguments.keys, &arguments.values};
        for (size_t i = 0; i < std::size(inputs); ++i) {
            if (normalizers_[i]) {
                ValueForms out = frame.value(node_.inputs[i]);
                out.floats = normalized;
                normalizers_[i](frame, std::exchange(*inputs[i], normalized), out);
                normalized += size_t{out.rows} * out.width;
                arguments.norms[i] = {};
            }
        }
    }

    void prefill(const Frame &frame, AttentionArguments &arguments) const {
        if (arguments.is_quantized) {
            constexpr uint32_t kMaxShares = 128; // of all prompts: one for each multiprocessor
            arguments.widened = frame.workspace<uint16_t>();
            const uint32_t prompts = std::min(frame.run_count, frame.step.sequence_count);
            frame.session.launch(widen_,
                                 {{std::min(max_pages_, divide_up(kMaxShares, prompts)),
                                   fixed_.head_count, frame.step.sequence_count},
                                  kRowThreads},
                                 arguments);
            arguments.cache = arguments.widened;
            arguments.is_quantized = false;
        }
        const uint32_t part = part_size(fixed_.padded_size);
        const uint32_t stage_bytes = sizeof(uint16_t) * BP_PAGE_TOKENS * part;
        arguments.stage_count = stage_count(prefill_, stage_bytes);
        const uint32_t run_blocks = divide_up(
            std::min(frame.longest_sequence, kRunTokens) * fixed_.group_size, kPrefillQueries);
        frame.session.launch(
            prefill_,
            {{fixed_.head_count * fixed_.padded_size / part, run_blocks, frame.run_count},
             kAttentionWarps * kWarpSize,
             arguments.stage_count * stage_bytes},
            arguments);
    }

    bp_node node_;
    uint32_t max_pages_;
    Rope query_rope_;
    Rope key_rope_;
    std::array<Normalizer, 3> normalizers_;
    AttentionArguments fixed_{};
    uint32_t head_groups_ = 0;
    Kernel decode_;
    Kernel batched_;
    Kernel prefill_;
    Kernel store_;
    Kernel widen_;
};

} // namespace

void add_launches(Assembly &assembly, const plugin::FusedAttention &fused) {
    AttentionLaunch launch(assembly, fused);
    assembly.launches.emplace_back(launch);
}

} // namespace backplane::cuda
