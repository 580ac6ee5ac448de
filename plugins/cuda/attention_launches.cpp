// An attention phase. Where each sequence has one token it is one kernel. Otherwise one kernel
// stores the keys and values, and each sequence then takes decode or prefill attention.
#include "launches.hpp"

namespace backplane::cuda {
namespace {

// What follows from the cache alone.
AttentionArguments arguments_for(const bp_cache_info &cache, uint32_t query_width) {
    return {.is_quantized = cache.type == BP_TYPE_Q8_0,
            .page_table = cache.page_table,
            .head_count = cache.head_count,
            .head_size = cache.head_size,
            .padded_size = Cache::padded_size(cache),
            .group_size = query_width / cache.head_size / cache.head_count};
}

void bind_values(const Frame &frame, const bp_node &node, AttentionArguments &arguments) {
    arguments.step = frame.step;
    arguments.queries = frame.floats(node.inputs[0]);
    arguments.keys = frame.floats(node.inputs[1]);
    arguments.values = frame.floats(node.inputs[2]);
    arguments.out = frame.value(node.output);
}

// The kernels that take many tokens of a sequence.
class PrefillKernels {
public:
    PrefillKernels(const Assembly &assembly, const bp_cache_info &cache)
        : store_(assembly.kernel("cache", "store_keys")),
          attend_(
              assembly.kernel("attention_prefill",
                              "attention_prefill_" + std::to_string(Cache::padded_size(cache)))),
          merge_(assembly.kernel("attention_prefill",
                                 "merge_prefill_" + std::to_string(Cache::padded_size(cache)))) {}

    void store(Session &session, const AttentionArguments &arguments, uint32_t tokens) const {
        const uint32_t pieces =
            arguments.head_count * arguments.padded_size / (kStoredPieces * kWarpSize);
        session.launch(store_, {{divide_up(tokens, 8U), pieces, 1}, 8 * kWarpSize}, arguments);
    }

    // The runs have `tokens` in all, and the most that any sees are about `pages`. With 0 for
    // those, nothing is split.
    void attend(const Frame &frame, AttentionArguments &arguments, uint32_t runs, uint32_t longest,
                uint32_t tokens, uint32_t pages) const {
        const uint32_t part = part_size(arguments.padded_size);
        const uint32_t stage_bytes = sizeof(uint16_t) * BP_PAGE_TOKENS * part *
                                     (attend_.is_hopper && part <= kLargestWholePage ? 2 : 1);
        arguments.stage_count = stage_count(attend_, stage_bytes);
        const uint32_t run_queries = std::min(longest, kRunTokens) * arguments.group_size;
        const uint32_t parts = arguments.head_count * arguments.padded_size / part;
        const uint32_t busy =
            std::max(runs, divide_up(tokens * arguments.group_size, kPrefillQueries));
        arguments.run_blocks = divide_up(run_queries, kPrefillQueries);
        arguments.split_count = prefill_splits(parts * arguments.run_blocks * runs, parts * busy,
                                               pages, frame.session.card().multiprocessors());
        arguments.partials = frame.scratch<float>(frame.plan.partial_sums_offset);
        constexpr uint32_t kThreads = kAttentionWarps * kWarpSize;
        frame.session.launch(attend_,
                             {{parts, arguments.run_blocks * arguments.split_count, runs},
                              kThreads,
                              arguments.stage_count * stage_bytes},
                             arguments);
        if (arguments.split_count > 1) {
            frame.session.launch(
                merge_, {{parts, divide_up(run_queries * part / 2, kThreads), runs}, kThreads},
                arguments);
        }
    }

private:
    Kernel store_;
    Kernel attend_;
    Kernel merge_;
};

class AttentionLaunch {
public:
    AttentionLaunch(Assembly &assembly, const plugin::FusedAttention &fused)
        : node_(fused.attention), max_pages_(assembly.graph.max_pages),
          query_rope_(fused.query_rope ? make_rope(assembly, *fused.query_rope) : Rope{}),
          key_rope_(fused.key_rope ? make_rope(assembly, *fused.key_rope) : Rope{}),
          prefill_(assembly, assembly.caches[node_.cache]->info()) {
        const Cache &cache = *assembly.caches[node_.cache];
        const bp_cache_info &info = cache.info();
        const uint32_t query_width = assembly.plan.values[node_.output].shape.width;
        fixed_ = arguments_for(info, query_width);
        fixed_.sinks = assembly.vector(node_.weights[0]);
        fixed_.cache = cache.pages();
        fixed_.scale = node_.parameters.attention.scale;
        fixed_.soft_cap = node_.parameters.attention.soft_cap;
        fixed_.window = node_.parameters.attention.window;
        if (node_.flags & BP_ATTENTION_BY_BLOCKS) {
            fixed_.list_length = assembly.plan.values[node_.inputs[3]].shape.width;
            fixed_.block_size = node_.parameters.attention.block_size;
            fixed_.visible_stride = visible_words(assembly.graph);
            mark_blocks_ = mark_blocks(assembly, node_);
        }
        for (size_t i = 0; i < std::size(fused.head_norms); ++i) {
            if (const std::optional<bp_node> &norm = fused.head_norms[i]) {
                fixed_.norms[i] = {assembly.vector(norm->weights[0]),
                                   norm->parameters.norm.epsilon};
                normalizers_[i].emplace(assembly, norm);
            }
        }
        head_groups_ = decode_head_groups(info, query_width);

        const std::string form =
            (fixed_.is_quantized ? "quantized_" : "") + std::to_string(fixed_.padded_size);
        decode_ = assembly.kernel("attention_decode",
                                  (is_sparse() ? "attention_sparse_" : "attention_decode_") + form);
        if (!is_sparse() && fixed_.padded_size <= kLargestBatchedHead) {
            batched_ = assembly.kernel("attention_decode", "attention_batched_" + form);
        }
        widen_ = assembly.kernel("cache", "widen_pages");
    }

    void operator()(const Frame &frame) const {
        AttentionArguments arguments = fixed_;
        bind_values(frame, node_, arguments);
        arguments.query_rotation = query_rope_.in(frame);
        arguments.key_rotation = key_rope_.in(frame);
        if (node_.flags & BP_ATTENTION_AHEAD) {
            arguments.ahead = frame.floats(node_.inputs[3]);
        } else if (is_sparse()) {
            arguments.lists = frame.floats(node_.inputs[3]);
        }
        if (frame.longest_sequence == 1) {
            decode(frame, arguments, frame.token_count);
            return;
        }
        normalize_heads(frame, arguments);
        if (arguments.keys) {
            prefill_.store(frame.session, arguments, frame.token_count);
            arguments.keys = nullptr;
        }
        if (is_sparse() && frame.run_count > 0 && gathering_pays(frame)) {
            decode(frame, arguments, frame.token_count);
            return;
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
    bool is_sparse() const { return fixed_.block_size != 0; }

    // Decode attention reads only a token's own blocks. Prefill reads the whole context and masks
    // it, but does so for many tokens at once, and takes this much less time for a position.
    bool gathering_pays(const Frame &frame) const {
        constexpr uint64_t kPrefillAdvantage = 12;
        return frame.mean_position >
               kPrefillAdvantage * fixed_.list_length * round_up(fixed_.block_size, 8U);
    }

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
                (*normalizers_[i])(frame, std::exchange(*inputs[i], normalized), out);
                normalized += size_t{out.rows} * out.width;
                arguments.norms[i] = {};
            }
        }
    }

    void prefill(const Frame &frame, AttentionArguments &arguments) const {
        if (is_sparse()) {
            mark_blocks_(frame);
            arguments.visible = frame.scratch<uint32_t>(frame.plan.visible_offset);
        }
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
        const uint32_t view = fixed_.window != 0 ? std::min(fixed_.window, frame.longest_context)
                                                 : frame.longest_context;
        prefill_.attend(frame, arguments, frame.run_count, frame.longest_sequence,
                        frame.token_count - frame.decoded_count, view / BP_PAGE_TOKENS);
    }

    bp_node node_;
    uint32_t max_pages_;
    Rope query_rope_;
    Rope key_rope_;
    PrefillKernels prefill_;
    std::array<std::optional<Normalizer>, 3> normalizers_;
    AttentionArguments fixed_{};
    uint32_t head_groups_ = 0;
    Kernel decode_;
    Kernel batched_;
    Kernel widen_;
    Launch mark_blocks_;
};

} // namespace

void add_launches(Assembly &assembly, const plugin::FusedAttention &fused) {
    assembly.launches.emplace_back(AttentionLaunch(assembly, fused));
}

// Runs are cut from the whole step, so that short texts share their blocks.
Launch encoder_attention(Assembly &assembly, const bp_node &node) {
    const bp_cache_info cache = encoder_cache(assembly.graph, node);
    AttentionArguments fixed = arguments_for(cache, assembly.plan.values[node.output].shape.width);
    fixed.scale = node.parameters.encoder.scale;
    fixed.window = node.parameters.encoder.window;
    fixed.encodes = true;
    return [=, kernels = PrefillKernels(assembly, cache)](const Frame &frame) {
        AttentionArguments arguments = fixed;
        bind_values(frame, node, arguments);
        arguments.cache = frame.workspace<uint16_t>();
        const uint32_t tokens = frame.token_count;
        kernels.store(frame.session, arguments, round_up<uint32_t>(tokens, BP_PAGE_TOKENS));
        kernels.attend(frame, arguments, divide_up(tokens, kRunTokens), tokens, tokens, 0);
    };
}

} // namespace backplane::cuda
