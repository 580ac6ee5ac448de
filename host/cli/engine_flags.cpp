#include "engine_flags.hpp"

#include <numeric>

#include <fmt/core.h>

#include "draft_model.hpp"
#include "log.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// Without -c, a draft model has a cache of so many tokens, and longer texts get no drafts from it.
constexpr uint32_t default_draft_context = 16384;

void check_split(const std::vector<double> &split, size_t gpus) {
    const auto used = std::span(split).first(std::min(split.size(), gpus));
    if (!split.empty() && gpus > 0 && std::reduce(used.begin(), used.end()) <= 0) {
        throw UsageError(fmt::format("-ts gives no share to any of the {} devices in use", gpus));
    }
}

bp_type parse_cache_type(const std::string &text) {
    for (const bp_type type : {BP_TYPE_F16, BP_TYPE_Q8_0}) {
        if (text == bp_traits(type).name) {
            return type;
        }
    }
    throw UsageError("a cache can be f16 or q8_0");
}

// A comma inside a pattern, as in `x{1,2}`, comes before the rule's `=` and so ends no rule.
void add_weight_rules(std::string_view text, std::vector<WeightRule> &rules) {
    do {
        const size_t equals = text.find('=');
        const size_t end = std::min(text.find(',', equals), text.size());
        if (equals == std::string_view::npos || equals == 0 || end == equals + 1) {
            throw UsageError("a rule is a pattern, `=` and a device, such as exps=CPU");
        }
        rules.push_back({std::string(text.substr(0, equals)),
                         std::string(text.substr(equals + 1, end - equals - 1))});
        text.remove_prefix(std::min(end + 1, text.size()));
    } while (!text.empty());
}

} // namespace

RunningModel::RunningModel(const Model &model, const EngineFlags &flags,
                           const EngineOptions &options)
    : profiler_(flags.profile), registry_(flags.common.open_registry(flags.device_text)),
      devices_(choose_devices(registry_, flags.device_text)), threads_(options.threads) {
    if (ClusterRank *const rank = flags.cluster.rank) {
        engine_ = rank->start(model, devices_, options);
        flags.model.finish_loading(model, rank->own_weights());
    } else {
        check_split(options.split, devices_.size() - 1);
        if (flags.draft_path.empty()) {
            engine_ = std::make_unique<Engine>(model, devices_, options);
        } else {
            load_with_draft_model(model, flags, options);
        }
        flags.model.finish_loading(model);
    }
    log_info(engine_->summary());
    if (profiler_) {
        engine_->start_profile(profiler_->profile());
    }
}

// The draft model is loaded first, since the other takes what memory is left. The two share their
// sessions, or the waiting threads of one would take the cores from the other.
void RunningModel::load_with_draft_model(const Model &model, const EngineFlags &flags,
                                         EngineOptions options) {
    draft_model_ =
        std::make_unique<Model>(load_model(flags.draft_path, flags.model.load_options()));
    check_same_vocabulary(model, *draft_model_);

    options.sessions = std::make_shared<SharedSessions>();
    options.looks_up_prompts = options.speculation != Speculation::off;
    options.speculation = flags.common.settings.boolean("speculation.exact") && devices_.size() == 1
                              ? Speculation::exact
                              : Speculation::anywhere;
    auto draft_engine = std::make_unique<Engine>(
        *draft_model_, devices_,
        EngineOptions{.batch = max_draft_model_tokens,
                      .sequences = std::min(options.sequences, max_drafted_answers),
                      .threads = options.threads,
                      .shares_cache = true,
                      .cache_tokens =
                          options.context != 0 ? options.context : default_draft_context,
                      .gpu_layers = options.gpu_layers == 0U ? options.gpu_layers : std::nullopt,
                      .split = {1},
                      .gpu_memory = options.gpu_memory,
                      .sessions = options.sessions});
    engine_ = std::make_unique<Engine>(model, devices_, options);
    if (engine_->sequences().has_state()) {
        throw UsageError(
            "-md does not work with a recurrent model, whose state cannot take a wrong "
            "draft back; leave it out");
    }
    log_info(fmt::format("drafts by {}: {}", flags.draft_path.string(), draft_engine->summary()));
    engine_->set_draft_engine(std::move(draft_engine));
}

void RunningModel::finish() {
    engine_.reset();
    if (profiler_) {
        profiler_->report(devices_, threads_);
    }
}

EngineFlags::EngineFlags(CommandLine &line, bool generates)
    : cluster(line), common(line), model(line) {
    common.plugins.only_for_default = true;
    line.when_parsed([this] {
        if (options.cache_type != value_type_) {
            throw UsageError("keys and values are cached in one type, so -ctk and -ctv must agree");
        }
        if (!draft_path.empty() && (cluster.rank || profile)) {
            throw UsageError("nothing is drafted with --cluster or --profile; leave out -md");
        }
        if (cluster.rank) {
            cluster.rank->take_place(*this);
        }
    });
    if (generates) {
        line.option("-md,--model-draft", "MODEL", draft_path,
                    "A small model of the same family, whose drafts make answers faster");
    }
    line.option("-dev,--device", "LIST", device_text,
                "Devices by id or plugin; `gpu` for any GPU, `none` for the CPU alone");
    line.add({"-t,--threads", "N", "CPU threads (default: the cores that we may use)",
              [this](const std::string &text) {
                  options.threads = std::max(0, CommandLine::parse_value<int32_t>(text));
              }});
    line.option("-c,--ctx-size", "N", options.context,
                "Context in tokens (default: the model's, cut to what memory allows)");
    line.option("-b,--batch-size", "N", options.batch,
                "Tokens in one step (default: 512, on a GPU 2048 or more)");
    line.add({"-ctk,--cache-type-k", "TYPE", "Type of the cached keys: f16 or q8_0 (default: f16)",
              [this](const std::string &text) { options.cache_type = parse_cache_type(text); }});
    line.add({"-ctv,--cache-type-v", "TYPE", "Type of the cached values, which must be the same",
              [this](const std::string &text) { value_type_ = parse_cache_type(text); }});
    line.add({"-ngl,--gpu-layers,--n-gpu-layers", "N",
              "Layers to put on GPUs, or `all` (default: `auto`, as many as fit)",
              [this](const std::string &text) {
                  if (text == "auto" || text == "-1") {
                      options.gpu_layers.reset();
                  } else {
                      options.gpu_layers =
                          text == "all" ? UINT32_MAX : CommandLine::parse_value<uint32_t>(text);
                  }
              }});
    line.add({"-cmoe,--cpu-moe", "", "Keep all experts on the CPU",
              [this](const std::string &) { options.cpu_expert_layers = UINT32_MAX; }});
    line.option("-ncmoe,--n-cpu-moe", "N", options.cpu_expert_layers,
                "Keep the experts of the first N layers on the CPU (default: as few as can be)");
    line.add({"-ot,--override-tensor", "PATTERN=DEVICE,...",
              "Put the weights whose names match on a device, such as exps=CPU",
              [this](const std::string &text) { add_weight_rules(text, options.weight_rules); }});
    line.add({"--gpu-memory", "MIB", "The most memory to take of each GPU (default: what is free)",
              [this](const std::string &text) {
                  options.gpu_memory = uint64_t{CommandLine::parse_value<uint32_t>(text)} << 20;
              }});
    line.add({"-ts,--tensor-split", "LIST", "Each GPU's or rank's share of the layers, such as 3,1",
              [this](const std::string &text) {
                  options.split.clear();
                  for (const std::string &share : split_list(text, ',')) {
                      options.split.push_back(CommandLine::parse_value<double>(share));
                      if (options.split.back() < 0) {
                          throw UsageError("a share cannot be negative");
                      }
                  }
              }});
    line.option("--profile", "[=FILE]", profile,
                "Show where the time went; FILE gets a trace for Perfetto");
    line.add({"-fa,--flash-attn", "on", "Accepted; attention is always fused",
              [](const std::string &text) {
                  if (text != "on" && text != "auto" && text != "1") {
                      throw UsageError(
                          "attention is always fused, so it takes only `on` or `auto`");
                  }
              }});
    line.add({"--jinja", "", "Accepted; it changes nothing", [](const std::string &) {}});
}

RunningModel EngineFlags::start(const Model &loaded) const {
    EngineOptions chosen;
    try {
        chosen = with_settings(options, common.settings);
    } catch (const std::invalid_argument &error) {
        throw UsageError(error.what());
    }
    if (profile) { // it would take steps with drafts for those of a prompt
        chosen.speculation = Speculation::off;
    }
    return {loaded, *this, chosen};
}

} // namespace backplane
