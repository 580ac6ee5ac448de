#include "served_models.hpp"

#include <algorithm>
#include <cmath>
#include <ctime>

#include <fmt/core.h>

#include "device_listing.hpp"
#include "log.hpp"
#include "words.hpp"

namespace backplane {

// Amounts of memory. The GPUs count as one, since a model's layers can be split among them.
struct MemoryAmounts {
    double gpus = 0;
    double cpu = 0;

    double &of(const Device &device) { return device.is_cpu() ? cpu : gpus; }
};

namespace {

// So many answers share a step on any machine, and more do as far as memory is to spare.
constexpr uint32_t least_sequences_per_step = 64;

constexpr uint32_t max_queue = 65536;

// A model fits beside others if it gets this much context, with every layer where it would be
// alone.
constexpr uint32_t least_shared_context = 8192;

// Placement leaves a twentieth of the free memory alone, and this covers that.
constexpr double memory_margin = 1.06;

// `cap` is the most that the process may take of each GPU, or 0.
double unclaimed_bytes(const Device &device, uint64_t cap) {
    const FreeMemory free = free_memory(device);
    const double bytes =
        device.info.memory_total == 0 ? INFINITY : static_cast<double>(free.unclaimed);
    const uint64_t allowed = cap - std::min(cap, free.overhead + device.ledger->claimed);
    return cap == 0 || device.is_cpu() ? bytes : std::min(bytes, static_cast<double>(allowed));
}

MemoryAmounts unclaimed_memory(const std::vector<Device> &devices, uint64_t cap) {
    MemoryAmounts amounts;
    for (const Device &device : devices) {
        amounts.of(device) += unclaimed_bytes(device, cap);
    }
    return amounts;
}

MemoryAmounts claimed_memory(const std::vector<Device> &devices) {
    MemoryAmounts amounts;
    for (const Device &device : devices) {
        amounts.of(device) += static_cast<double>(device.ledger->claimed);
    }
    return amounts;
}

// Places the model on devices without a limit, to learn what it would take.
MemoryAmounts needed_memory(const Model &model, const EmbeddingChoice &embedding,
                            std::vector<Device> devices, EngineOptions options) {
    for (Device &device : devices) {
        device.info.memory_free = uint64_t{1} << 60;
    }
    options.gpu_memory = 0;
    options.wanted_sequences = 0;
    options.sizes_cache_for_one = true;
    const Placement placement =
        embedding.applies_to(model)
            ? EmbeddingModel::plan(model, devices, options, embedding.pooling)
            : place(build_model_graph(model, options.candidates, options.context), devices, options,
                    least_shared_context);
    MemoryAmounts amounts;
    for (size_t index = 0; index < devices.size(); ++index) {
        amounts.of(devices[index]) += memory_margin * static_cast<double>(placement.bytes[index]);
    }
    return amounts;
}

// Left alone, a model's context would take all the memory that there is. This gives it what it
// needs and half of the rest, so that another can run beside it.
std::vector<Device> with_room_for_others(std::vector<Device> devices, MemoryAmounts needed,
                                         uint64_t cap) {
    MemoryAmounts unclaimed = unclaimed_memory(devices, cap);
    for (Device &device : devices) {
        if (const double all = unclaimed.of(device);
            std::isfinite(all) && all > needed.of(device)) {
            const double share = (1 + needed.of(device) / all) / 2;
            device.info.memory_free = static_cast<uint64_t>(share * unclaimed_bytes(device, cap));
        }
    }
    return devices;
}

std::string file_name_of(const std::filesystem::path &given) {
    const std::filesystem::path path = std::filesystem::absolute(given).lexically_normal();
    return (path.has_filename() ? path : path.parent_path()).filename().string();
}

} // namespace

ServingFlags::ServingFlags(CommandLine &line)
    : engine(line), escapes(line), sampling(line, escapes), chat(line) {
    engine.common.plugins.only_for_default = false; // a route lists every device
    add_embedding_flags(line, embedding);
    line.add({"--max-queue", "N", "Answers of a model that may run or wait at once (default: 1024)",
              [this](const std::string &text) {
                  queue = CommandLine::parse_value<uint32_t>(text);
                  if (queue == 0 || queue > max_queue) {
                      throw UsageError(fmt::format("it must be 1 to {}", max_queue));
                  }
              }});
    line.add({"-a,--alias", "NAME", "The name of the model of -m (default: that of its file)",
              [this](const std::string &names) { alias = names.substr(0, names.find(',')); }});
    line.option("--cache-tokens", "N", engine.options.cache_tokens,
                "Tokens that all answers can hold together (default: what memory allows)");
}

class ServedModels::Hosted final : public PooledModel {
public:
    Hosted(const ServedModels &owner, const OfferedModel &offer)
        : owner_(owner), flags_(owner.flags_), name_(offer.name),
          opened_(flags_.engine.model.read(offer.path), flags_.chat.read_source()),
          embedding_(owner.embedding_for(offer.name)), options_(flags_.engine.chosen_options()) {
        options_.sequences = std::min({least_sequences_per_step, flags_.queue,
                                       options_.batch != 0 ? options_.batch : UINT32_MAX});
        options_.wanted_sequences = flags_.queue;
        options_.shares_cache = true;
        options_.candidates = BP_MAX_TOP_K;
        if (flags_.chat.names_template()) {
            opened_.chat_template();
        }
    }

    const OpenedModel &opened() const override { return opened_; }

    bool fits() const override {
        if (owner_.is_single_) {
            return true;
        }
        const MemoryAmounts unclaimed = unclaimed_memory(owner_.devices_, options_.gpu_memory);
        return needed().gpus <= unclaimed.gpus && needed().cpu <= unclaimed.cpu;
    }

    void load() override {
        std::vector<Device> devices = owner_.devices_;
        if (!owner_.is_single_) {
            log_info(fmt::format("loading {}: {}", name_, opened_.model().summary()));
            devices = with_room_for_others(std::move(devices), needed(), options_.gpu_memory);
            options_.sessions = std::make_shared<SharedSessions>();
            options_.sessions->emplace(devices.back().id, owner_.cpu_session_);
        }
        const MemoryAmounts before = claimed_memory(devices);
        if (embedding_.applies_to(opened_.model())) {
            load_embedder(devices);
        } else {
            load_generator(devices);
        }
        const MemoryAmounts after = claimed_memory(devices);
        footprint.gpu_bytes = static_cast<uint64_t>(after.gpus - before.gpus);
        footprint.bytes = footprint.gpu_bytes + static_cast<uint64_t>(after.cpu - before.cpu);
        if (owner_.cpu_session_ && std::ranges::count(footprint.devices, devices.back().id) != 0) {
            step_turns = owner_.cpu_session_->turns();
        }
    }

    void unload() override {
        generator.reset();
        loaded_.reset();
        if (running_) {
            running_->finish();
        }
        embedder.reset();
        if (running_embedder_) {
            running_embedder_->finish();
        }
    }

private:
    const MemoryAmounts &needed() const {
        if (!needed_) {
            needed_ = needed_memory(opened_.model(), embedding_, owner_.devices_, options_);
        }
        return *needed_;
    }

    void load_generator(const std::vector<Device> &devices) {
        try {
            opened_.chat_template();
        } catch (const std::runtime_error &error) {
            log_info(fmt::format("only /v1/completions is served: {}", error.what()));
        }
        Request defaults = flags_.sampling.request_for(opened_.model());
        defaults.reasoning_budget = flags_.chat.reasoning_budget;
        Engine &engine =
            running_.emplace(opened_.model(), flags_.engine, options_, devices).engine();
        generator.emplace(ServedModel{.loaded = loaded_.emplace(opened_, engine, flags_.queue),
                                      .name = name_,
                                      .defaults = std::move(defaults),
                                      .default_chat_options = flags_.chat.options,
                                      .splits_reasoning = flags_.chat.splits_reasoning});
        footprint.devices = engine.device_ids();
        footprint.context = engine.context();
    }

    void load_embedder(const std::vector<Device> &devices) {
        EmbeddingModel &model =
            running_embedder_.emplace(opened_, flags_.engine, embedding_, options_, devices)
                .model();
        embedder.emplace(ServedEmbedder{model, name_});
        footprint.devices = model.device_ids();
        footprint.context = model.context();
    }

    const ServedModels &owner_;
    const ServingFlags &flags_;
    const std::string name_;
    const OpenedModel opened_;
    const EmbeddingChoice embedding_;
    EngineOptions options_;
    mutable std::optional<MemoryAmounts> needed_; // known once the pool's thread has asked
    std::optional<RunningModel> running_;
    std::optional<LoadedModel> loaded_;
    std::optional<RunningEmbedder> running_embedder_;
};

EmbeddingChoice ServedModels::embedding_for(const std::string &name) const {
    return !named_ || named_->name == name ? flags_.embedding : EmbeddingChoice();
}

void ServedModels::open_devices() {
    const EngineFlags &engine = flags_.engine;
    registry_.emplace(engine.common.open_registry(engine.device_text));
    devices_ = choose_devices(*registry_, engine.device_text);
}

std::unique_ptr<ModelPool> ServedModels::make_pool(ModelPool::Limits limits) {
    const ModelOptions &model = flags_.engine.model;
    if (model.names_model()) {
        const std::filesystem::path path = model.locate();
        std::string name = model.given_name().value_or(file_name_of(path));
        if (!is_single_ && name.ends_with(".gguf")) {
            name.erase(name.rfind('.'));
        }
        named_ = {.name = flags_.alias.empty() ? name : flags_.alias,
                  .path = path,
                  .modified = std::time(nullptr)};
    }
    if (is_single_) {
        OfferedModel offer{named_->name, named_->path, named_->modified};
        std::unique_ptr<PooledModel> opened = open(offer);
        log_info(opened->opened().model().summary());
        offer.facts = facts_of(opened->opened().model());
        offer.facts.embeds = flags_.embedding.applies_to(opened->opened().model());
        open_devices();
        return std::make_unique<ModelPool>(*this, limits, std::move(offer), std::move(opened));
    }
    const size_t count = local_models().size();
    open_devices();
    cpu_session_ =
        std::make_shared<Session>(devices_.back(), flags_.engine.chosen_options().threads);
    log_info(count == 0 ? "there is no model on this machine yet; get one with `backplane pull "
                          "OWNER/REPO`, or name a folder with --models-dir"
                        : fmt::format("models that are loaded when they are asked for: {}; "
                                      "`backplane list` shows them",
                                      count));
    return std::make_unique<ModelPool>(*this, limits);
}

std::vector<hub::LocalModel> ServedModels::local_models() const {
    std::vector<hub::LocalModel> models = list_local_models(flags_.engine.common.settings);
    if (named_) {
        std::erase_if(models, [&](const auto &other) { return other.name == named_->name; });
        models.insert(models.begin(), *named_);
    }
    return models;
}

OfferedModel ServedModels::offer_of(const hub::LocalModel &model, std::string &problem) {
    const std::lock_guard lock(mutex_);
    auto known = examined_.find(model.path);
    if (known == examined_.end() || known->second.modified != model.modified ||
        known->second.bytes != model.bytes) {
        known = examined_
                    .insert_or_assign(model.path, Examined{model.modified, model.bytes,
                                                           examine({.path = model.path})})
                    .first;
    }
    problem = model.problem.empty() ? known->second.result.problem : model.problem;
    OfferedModel offer{model.name, model.path, model.modified, known->second.result.facts};
    offer.facts.embeds |= embedding_for(model.name).is_asked_for();
    return offer;
}

// The caches hold models of every kind, so only those that can run are listed. A file in the models
// folder was put there to be served, and a request for it tells what is wrong with it.
std::vector<OfferedModel> ServedModels::list() {
    std::vector<OfferedModel> offers;
    for (const hub::LocalModel &model : local_models()) {
        std::string problem;
        OfferedModel offer = offer_of(model, problem);
        if (problem.empty() || model.store == hub::Store::folder) {
            offers.push_back(std::move(offer));
        }
    }
    return offers;
}

OfferedModel ServedModels::find(const std::string &name) {
    const std::vector<hub::LocalModel> models = local_models();
    const hub::LocalModel *model = hub::find_local_model(models, name);
    if (!model) {
        throw NoSuchModel(
            fmt::format("the model '{:.200}' was not found; /v1/models lists those on "
                        "this machine, and `backplane pull` downloads others",
                        name));
    }
    if (!model->problem.empty()) {
        throw std::runtime_error(fmt::format("cannot load {}: {}", model->name, model->problem));
    }
    std::string problem; // Loading reports it.
    return offer_of(*model, problem);
}

std::unique_ptr<PooledModel> ServedModels::open(const OfferedModel &offer) {
    return std::make_unique<Hosted>(*this, offer);
}

std::string ServedModels::describe_devices(const ModelPool &pool) const {
    Json listing = device_listing(*registry_);
    std::vector<std::string> in_use;
    for (const ModelPool::Resident &resident : pool.residents()) {
        std::ranges::copy_if(
            resident.footprint.devices, std::back_inserter(in_use),
            [&](const std::string &id) { return std::ranges::count(in_use, id) == 0; });
    }
    listing["in_use"] = in_use;
    for (size_t index = 0; const Device &device : registry_->devices()) {
        listing["devices"][index++]["memory_used"] = device.ledger->claimed.load();
    }
    return listing.dump(-1, ' ', false, Json::error_handler_t::replace);
}

} // namespace backplane
