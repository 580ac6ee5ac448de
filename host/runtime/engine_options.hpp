#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backplane/blocks.h"

namespace backplane {

struct Model;
class Session;
class Settings;

// The open sessions, by the id of their device.
using SharedSessions = std::map<std::string, std::shared_ptr<Session>>;

// Says where a scheduler may draft tokens.
enum class Speculation {
    off,
    exact, // on devices whose results do not depend on the length of a step
    anywhere,
};

// Sends the nodes whose weights match an ECMAScript regular expression to a device.
struct WeightRule {
    std::string pattern;
    std::string device; // an id, or "cpu", in any letter case
};

struct EngineOptions {
    uint32_t context = 0;   // tokens of one sequence; 0 for the model's, cut to what memory allows
    uint32_t batch = 0;     // tokens of one step; 0 for what suits the first device
    uint32_t sequences = 1; // of one step
    uint32_t predictions = 1; // of one step; never fewer than `sequences`
    uint32_t candidates = 1;  // of each prediction, up to BP_MAX_TOP_K
    uint32_t threads = 0;     // 0 lets each plugin choose

    // Without this, each of the sequences has room for a whole context. With it they share a cache
    // of at least one context, which also keeps what later prompts may begin with.
    bool shares_cache = false;
    uint32_t cache_tokens = 0; // of that cache; 0 for what half of the spare memory holds

    // With this, a shared cache whose size is left open is as large as for a single sequence.
    bool sizes_cache_for_one = false;

    // With a shared cache, up to so many sequences share a step as far as memory is to spare.
    // Unlike `sequences`, this never shortens the context or moves a layer.
    uint32_t wanted_sequences = 0;

    // Without this, the host samples even where the device could.
    bool samples_on_device = true;

    bp_type cache_type = BP_TYPE_F16; // of keys and values; or BP_TYPE_Q8_0

    // So many of the last layers leave the CPU, with the output head as one. By default all that
    // fit do.
    std::optional<uint32_t> gpu_layers;

    // So many of the first layers keep their experts on the CPU. By default as few as possible do.
    std::optional<uint32_t> cpu_expert_layers;

    // Each device takes this share of those layers, or by default its share of the free memory.
    std::vector<double> split;

    // From this many tokens in a step, a GPU that can do so also computes what was left to the CPU,
    // and streams those weights. With 0, it does so from where that is measured to pay.
    uint32_t stream_from = 0;

    std::vector<WeightRule> weight_rules; // of which the first that matches a weight counts
    uint64_t gpu_memory = 0; // the most bytes that the process takes of each GPU; 0 for no limit

    // A layer whose experts do not fit its GPU caches this percentage of them there.
    uint32_t expert_cache = 30;

    Speculation speculation = Speculation::off;
    bool looks_up_prompts = true;
    bool uses_own_head = true;         // that came with the model
    const Model *draft_head = nullptr; // takes the place of that one

    bool caches_experts_at_once = false; // and not only once that is seen to pay

    // Engines that are given the same sessions share the threads and the scratch memory of each
    // device. Their calls may then not overlap.
    std::shared_ptr<SharedSessions> sessions;
};

// Fills in what the settings decide. Throws std::invalid_argument for a number out of range.
EngineOptions with_settings(EngineOptions options, const Settings &settings);

} // namespace backplane
