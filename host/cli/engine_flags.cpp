#include "engine_flags.hpp"

#include <numeric>

#include <fmt/core.h>

#include "draft_heads.hpp"
#include "draft_model.hpp"
#include "local_models.hpp"
#include "log.hpp"
#include "pull.hpp"
#include "words.hpp"

namespace backplane {
namespace {

// Without -c, a draft model has a cache of so many tokens, and longer texts get no drafts from it.
constexpr uint32_t default_draft_context = 16384;

void check_split(const std::vector<double> &split, size_t gpus) {
    const auto used = std::span(split).first(std::min(split.size(), gpus));
    if (!split.empty() && gpus > 0 && std::reduce(used.begin(), used.end()) <= 0) {
        throw UsageError(
            fmt::format("-ts or -mg gives no share to any of the {} devices in use", gpus));
    }
}

// llama.cpp's other types get the nearest of ours.
bp_type parse_cache_type(const std::string &text) {
    static const std::map<std::string, bp_type> nearest = {
        {"f32", BP_TYPE_F16},   {"f16", BP_TYPE_F16},   {"bf16", BP_TYPE_F16},
        {"q8_0", BP_TYPE_Q8_0}, {"q5_1", BP_TYPE_Q8_0}, {"q5_0", BP_TYPE_Q8_0},
        {"q4_1", BP_TYPE_Q8_0}, {"q4_0", BP_TYPE_Q8_0}, {"iq4_nl", BP_TYPE_Q8_0}};
    const auto found = nearest.find(lower_case(text));
    if (found == nearest.end()) {
        throw UsageError("a cache can be f16 or q8_0");
    }
    if (const char *name = bp_traits(found->second).name; found->first != name) {
        log_warning(fmt::format("a cache can be f16 or q8_0, so {} is used for {}", name, text));
    }
    return found->second;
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
      devices_(choose_devices(*registry_, flags.device_text)), threads_(options.threads) {
    load(model, flags, options);
}

RunningModel::RunningModel(const Model &model, const EngineFlags &flags,
                           const EngineOptions &options, std::vector<Device> devices)
    : profiler_(flags.profile), devices_(std::move(devices)), threads_(options.threads) {
    load(model, flags, options);
}

void RunningModel::load(const Model &model, const EngineFlags &flags,
                        const EngineOptions &options) {
    if (ClusterRank *const rank = flags.cluster.rank) {
        engine_ = rank->start(model, devices_, options);
        flags.model.finish_loading(model, rank->own_weights());
    } else {
        check_split(options.split, devices_.size() - 1);
        if (!flags.locate_draft) {
            engine_ = std::make_unique<Engine>(model, devices_, options);
        } else {
            load_with_draft_model(model, flags, options);
            if (!engine_->can_take_drafts_back()) {
                throw UsageError("-md does not work with a recurrent model on this device, which "
                                 "cannot take a wrong draft back; leave it out");
            }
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
    options.looks_up_prompts = options.speculation != Speculation::off;
    options.uses_own_head = false;
    options.speculation = flags.common.settings.boolean("speculation.exact") && devices_.size() == 1
                              ? Speculation::exact
                              : Speculation::anywhere;
    const std::filesystem::path path = flags.locate_draft();
    draft_model_ = std::make_unique<Model>(load_draft_head(path, flags.model.load_options()));
    if (is_draft_head(*draft_model_)) {
        options.draft_head = draft_model_.get();
        engine_ = std::make_unique<Engine>(model, devices_, options);
        return;
    }

    *draft_model_ = load_model(path, flags.model.load_options());
    check_same_vocabulary(model, *draft_model_);
    if (!options.sessions) {
        options.sessions = std::make_shared<SharedSessions>();
    }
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
    log_info(fmt::format("drafts by {}: {}", draft_model_->path.string(), draft_engine->summary()));
    engine_->set_draft_engine(std::move(draft_engine));
}

void RunningModel::finish() {
    engine_.reset();
    if (profiler_) {
        profiler_->report(devices_, threads_);
    }
}

EngineFlags::EngineFlags(CommandLine &line, bool generates)
    : cluster(line), common(line), log(line), model(line, common), generates_(generates) {
    common.plugins.only_for_default = true;
    add_cache_flags(line);
    add_split_flags(line);
    line.when_parsed([this] {
        if (locate_draft && (cluster.rank || profile)) {
            throw UsageError("nothing is drafted with --cluster or --profile; leave out -md");
        }
        if (cluster.rank) {
            cluster.rank->take_place(*this);
        }
    });
    if (generates) {
        add_draft_flags(line);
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
    line.option("--profile", "[=FILE]", profile,
                "Show where the time went; FILE gets a trace for Perfetto");
}

void EngineFlags::add_draft_flags(CommandLine &line) {
    line.add({"-md,--model-draft", "MODEL",
              "A small model of the same family or a draft head, to make answers faster",
              [this](const std::string &name) {
                  locate_draft = [this, name] { return locate_local_model(name, common.settings); };
              }});
    line.add(
        {"-hfd,--hf-repo-draft", "OWNER/REPO[:QUANT]", "Such a model on Hugging Face",
         [this](const std::string &spec) { locate_draft = [spec] { return fetch_model(spec); }; }});
}

// Keys and values are cached in one type. Where the flags name two, it is the more exact one.
void EngineFlags::add_cache_flags(CommandLine &line) {
    line.add({"-ctk,--cache-type-k", "TYPE",
              "Type of the cached keys and values: f16 or q8_0 (default: f16)",
              [this](const std::string &text) { key_type_ = parse_cache_type(text); }});
    line.add({"-ctv,--cache-type-v", "TYPE", "The same; f16 wins where the two differ",
              [this](const std::string &text) { value_type_ = parse_cache_type(text); }});
    line.when_parsed([this] {
        options.cache_type = key_type_.value_or(value_type_.value_or(BP_TYPE_F16));
        if (key_type_ && value_type_ && key_type_ != value_type_) {
            log_warning("keys and values are cached in one type, so both are f16");
            options.cache_type = BP_TYPE_F16;
        }
    });
}

void EngineFlags::add_split_flags(CommandLine &line) {
    line.add({"-ts,--tensor-split", "LIST", "Each GPU's or rank's share of the layers, such as 3,1",
              [this](const std::string &text) {
                  options.split.clear();
                  for (const std::string &share :
                       split_list(text, text.find('/') == std::string::npos ? ',' : '/')) {
                      options.split.push_back(CommandLine::parse_value<double>(share));
                      if (options.split.back() < 0) {
                          throw UsageError("a share cannot be negative");
                      }
                  }
              }});
    line.add({"-sm,--split-mode", "MODE",
              "`none` uses one GPU; `layer`, `row` and `tensor` all split by layers (default)",
              [this](const std::string &text) {
                  if (text != "none" && text != "layer" && text != "row" && text != "tensor") {
                      throw UsageError("'" + text + "' is not none, layer, row or tensor");
                  }
                  uses_one_gpu_ = text == "none";
              }});
    line.option("-mg,--main-gpu", "N", main_gpu_, "The GPU of -sm none, from 0 (default: 0)");
    line.when_parsed([this] {
        if (uses_one_gpu_ && !cluster.rank) {
            options.split.assign(main_gpu_, 0);
            options.split.push_back(1);
        }
    });
}

EngineOptions EngineFlags::chosen_options() const {
    EngineOptions chosen;
    try {
        chosen = with_settings(options, common.settings);
    } catch (const std::invalid_argument &error) {
        throw UsageError(error.what());
    }
    if (profile || !generates_) { // a profile would take steps with drafts for those of a prompt
        chosen.speculation = Speculation::off;
    }
    return chosen;
}

RunningModel EngineFlags::start(const Model &loaded) const {
    return {loaded, *this, chosen_options()};
}

} // namespace backplane
