// Translates Qwen3.8-Flash-Next, which adds to Qwen 3.5 with experts.
#include <numeric>

#include "decoder.hpp"
#include "tensor_views.hpp"

namespace backplane::huggingface {
namespace {

Value array_of_u64(const std::vector<uint64_t> &numbers) {
    const auto bytes = std::as_bytes(std::span(numbers));
    return {.type = ValueType::u64, .is_array = true, .numbers = {bytes.begin(), bytes.end()}};
}

// These are odd numbers from SplitMix64, and so small that no token's multiple overflows.
std::vector<uint64_t> hash_multipliers(uint64_t seed, uint32_t count, uint64_t token_count) {
    constexpr uint64_t increment = 0x9e3779b97f4a7c15;
    std::vector<uint64_t> multipliers;
    for (uint64_t state = seed + 2 * increment; multipliers.size() < count; state += increment) {
        uint64_t mixed = (state ^ (state >> 30)) * 0xbf58476d1ce4e5b9;
        mixed = (mixed ^ (mixed >> 27)) * 0x94d049bb133111eb;
        mixed ^= mixed >> 31;
        multipliers.push_back(2 * (mixed % (INT64_MAX / token_count / 2)) + 1);
    }
    return multipliers;
}

std::vector<uint64_t> primes_from(uint64_t least, size_t count) {
    std::vector<uint64_t> primes;
    for (uint64_t number = least; primes.size() < count; ++number) {
        uint64_t divisor = 2;
        while (divisor * divisor <= number && number % divisor != 0) {
            ++divisor;
        }
        if (divisor * divisor > number) {
            primes.push_back(number);
        }
    }
    return primes;
}

// The constants of the hash follow from config.json, so their copies among the weights are not
// read.
void set_ngram_table(const JsonNode &config, const Keys &keys) {
    const std::vector<JsonNode> layers = config["ple_layer_ids"].members();
    if (layers.empty()) {
        return;
    }
    if (layers.size() > 1) {
        throw config["ple_layer_ids"].unsupported("only one layer can have a table of n-grams");
    }
    const auto setting = [&](std::string_view key, uint64_t least, uint64_t most, uint64_t usual) {
        return config[key] ? config[key].integer(least, most) : usual;
    };
    const auto longest = static_cast<uint32_t>(setting("ngram_size", 2, 16, 3));
    const auto heads_per_ngram = static_cast<uint32_t>(setting("heads_per_ngram", 1, 64, 8));
    const std::vector<uint64_t> lengths =
        primes_from(setting("ngram_vocab_size_base", 2, UINT32_MAX, 20'000'000),
                    size_t{longest - 1} * heads_per_ngram);
    std::vector<uint64_t> starts(lengths.size());
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), uint64_t{0});
    const JsonNode ending = config["eos_token_id"];
    const bool is_list = ending.is_array() && !ending.members().empty();

    keys.set("ple.layers", std::vector{static_cast<int32_t>(layers[0].size() - 1)});
    keys.set("ple.ngram_size", longest);
    keys.set("ple.heads_per_ngram", heads_per_ngram);
    keys.set("ple.conv_kernel", config["ple_conv_kernel_size"].size_or(4));
    keys.set("ple.eos_token_id", (is_list ? ending.members().front() : ending).token_id());
    keys.set("embedding_length_per_layer_input",
             config["ple_embed_dim"].size_or(config["hidden_size"].size()) /
                 static_cast<uint32_t>(lengths.size()));
    keys.set("ple.layer_multipliers",
             array_of_u64(hash_multipliers(setting("seed", 0, INT64_MAX, 1234), longest,
                                           config["vocab_size"].size_or(248320))));
    keys.set("ple.head_offsets", array_of_u64(starts));
    keys.set("ple.head_vocab_sizes", array_of_u64(lengths));
}

std::vector<TensorRule> translate_indexer(const JsonNode &config, const Keys &keys) {
    const uint32_t heads = config["indexer_n_heads"].size();
    const uint32_t head_size = config["indexer_head_dim"].size();
    config["indexer_kv_heads"].integer(1, 1);
    keys.set("attention.indexer.head_count", heads);
    keys.set("attention.indexer.key_length", head_size);
    keys.set("attention.indexer.top_k", config["indexer_budget"].size());

    const std::vector<JsonNode> types = layer_types(config);
    std::vector<int32_t> block_sizes; // with 0 for a recurrent layer
    for (uint32_t layer = 0; layer < keys.get<uint32_t>("block_count"); ++layer) {
        const bool attends = types.empty()
                                 ? (layer + 1) % keys.get<uint32_t>("full_attention_interval") == 0
                                 : attends_fully(types[layer], "linear_attention");
        block_sizes.push_back(
            attends ? static_cast<int32_t>(config["indexer_compress_ratio"].size()) : 0);
    }
    keys.set("attention.compress_ratios", block_sizes);

    const auto rows = [](uint64_t first, uint64_t count) {
        return [=](const Tensor &joined) { return row_range(joined, first, count); };
    };
    const uint64_t queries = uint64_t{heads} * head_size;
    return {
        {"layers.*.self_attn.indexer.index_qk_proj", "blk.*.indexer.q_proj", rows(0, queries)},
        {"layers.*.self_attn.indexer.index_qk_proj", "blk.*.indexer.k_proj",
         rows(queries, head_size)},
        {"layers.*.self_attn.indexer.q_layernorm", "blk.*.indexer.q_norm"},
        {"layers.*.self_attn.indexer.k_layernorm", "blk.*.indexer.k_norm"},
    };
}

} // namespace

Architecture translate_qwen4_exp(const JsonNode &config, const Keys &keys) {
    Architecture architecture = translate_qwen35_moe(config, keys);
    const std::string gate = config["output_gate_type"].text_or("silu");
    if (gate != "sigmoid" && gate != "silu") {
        throw config["output_gate_type"].unsupported("the gates known are sigmoid and silu");
    }
    keys.set("ssm.sigmoid_gate", gate == "sigmoid");
    keys.set("expert_weights_norm", config["norm_topk_prob"].flag_or(true));
    keys.set("hyper_connection.count", config["hc_count"].size_or(4));
    keys.set("hyper_connection.low_rank", config["hc_lowrank"].size_or(320));
    set_ngram_table(config, keys);

    architecture.add(translate_indexer(config, keys));
    architecture.add({
        {"layers.*.attn_hyper_connection.hc_norm", "blk.*.hc_attn_norm"},
        {"layers.*.attn_hyper_connection.input_mix_weight_down", "blk.*.hc_attn_down"},
        {"layers.*.attn_hyper_connection.input_mix_weight_up", "blk.*.hc_attn_up"},
        {"layers.*.attn_hyper_connection.block_inject_weight", "blk.*.hc_attn_inject"},
        {"layers.*.mlp_hyper_connection.hc_norm", "blk.*.hc_ffn_norm"},
        {"layers.*.mlp_hyper_connection.input_mix_weight_down", "blk.*.hc_ffn_down"},
        {"layers.*.mlp_hyper_connection.input_mix_weight_up", "blk.*.hc_ffn_up"},
        {"layers.*.mlp_hyper_connection.block_inject_weight", "blk.*.hc_ffn_inject"},
        {"hyper_connection_mixer.hc_norm", "output_hc_norm"},
        {"hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
        {"hyper_connection_mixer.input_mix_weight_up", "output_hc_up"},
        {"layers.*.ple.ple_embedding.ngram_embedding", "per_layer_token_embd"},
        {"layers.*.ple.ple_embedding.ngram_embedding.shard_*", "per_layer_token_embd"},
        {"layers.*.ple.key_proj", "blk.*.ple_key"},
        {"layers.*.ple.value_proj", "blk.*.ple_value"},
        {"layers.*.ple.norm_key", "blk.*.ple_norm_key"},
        {"layers.*.ple.norm_query", "blk.*.ple_norm_query"},
        {"layers.*.ple.norm_conv", "blk.*.ple_norm_conv"},
        {"layers.*.ple.conv1d", "blk.*.ple_conv1d", taps_as_matrix},
    });
    architecture.buffers.insert(
        architecture.buffers.end(),
        {".layer_multipliers", ".ngram_heads_offsets", ".ngram_heads_vocab_sizes"});
    return with_shifted_norms(std::move(architecture));
}

} // namespace backplane::huggingface
