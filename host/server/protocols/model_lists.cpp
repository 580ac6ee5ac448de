// The routes that say which models there are, and which of them are loaded.
#include <ctime>

#include <fmt/chrono.h>

#include "handlers.hpp"
#include "json.hpp"

namespace backplane::server {
namespace {

// Ollama's clients take a time this far ahead for "never".
constexpr ModelPool::Seconds ollama_never = std::chrono::years(200);

std::optional<ModelPool::Resident> resident_of(const std::vector<ModelPool::Resident> &residents,
                                               const OfferedModel &offer) {
    const auto found = std::ranges::find_if(
        residents, [&](const auto &resident) { return resident.offer.name == offer.name; });
    return found == residents.end() ? std::nullopt : std::optional(*found);
}

// A model that is not loaded may get a shorter context than this, where memory is short.
uint32_t context_of(const OfferedModel &offer, const std::optional<ModelPool::Resident> &resident) {
    return resident ? resident->footprint.context : offer.facts.context;
}

Json openai_description(const OfferedModel &offer,
                        const std::vector<ModelPool::Resident> &residents) {
    const auto resident = resident_of(residents, offer);
    return {{"id", offer.name},
            {"object", "model"},
            {"created", offer.modified},
            {"owned_by", "backplane"},
            {"max_model_len", context_of(offer, resident)},
            {"embeds", offer.facts.embeds},
            {"status", {{"value", resident ? "loaded" : "unloaded"}}}};
}

Json ollama_details(const ModelFacts &facts) {
    const auto millions = static_cast<double>(facts.parameters) / 1e6;
    return {{"parent_model", ""},
            {"format", facts.format},
            {"family", facts.family},
            {"families", Json::array({facts.family})},
            {"parameter_size", millions < 1000 ? fmt::format("{:.2f}M", millions)
                                               : fmt::format("{:.1f}B", millions / 1000)},
            {"quantization_level", facts.quantization}};
}

// Front ends tell models apart by their digests. Ours is of the name, since hashing the files would
// take minutes.
Json ollama_description(const OfferedModel &offer, uint32_t context) {
    return {{"name", offer.name},
            {"model", offer.name},
            {"modified_at", iso_time(offer.modified)},
            {"size", offer.facts.bytes},
            {"digest",
             fmt::format("{0:016x}{0:016x}{0:016x}{0:016x}", std::hash<std::string>()(offer.name))},
            {"details", ollama_details(offer.facts)},
            {"context_length", context}};
}

// Each capability is found by making a prompt that needs it.
Json find_capabilities(const OpenedModel &opened) {
    const auto prompt_or_nothing = [](const auto &make) {
        try {
            return make().text;
        } catch (const std::exception &) {
            return std::string();
        }
    };
    const auto chat_prompt = [&](const ChatOptions &options) {
        return prompt_or_nothing(
            [&] { return opened.chat_request({}, {{"user", "Hello"}}, options).prompt; });
    };
    const auto thinking_prompt = [&](bool thinks) {
        return chat_prompt({.variables = {{"enable_thinking", thinks},
                                          {"reasoning_effort", thinks ? "high" : "low"}}});
    };
    Json capabilities = Json::array({"completion"});
    if (opened.model().tower) {
        capabilities.push_back("vision");
    }
    if (!chat_prompt({.tools = {{.name = "test"}}}).empty()) {
        capabilities.push_back("tools");
    }
    if (thinking_prompt(true) != thinking_prompt(false)) {
        capabilities.push_back("thinking");
    }
    if (!prompt_or_nothing([&] { return opened.infill_prompt({.prefix = "a"}); }).empty()) {
        capabilities.push_back("insert");
    }
    return capabilities;
}

} // namespace

std::string iso_time(std::time_t seconds) {
    return fmt::format("{:%FT%TZ}", fmt::gmtime(seconds));
}

HttpResponse list_models(const PlainCall &call) {
    const auto residents = call.models.residents();
    Json models = Json::array();
    for (const OfferedModel &offer : call.models.list()) {
        models.push_back(openai_description(offer, residents));
        for (const auto &[name, scale] : offer.facts.adapters) {
            Json adapted = openai_description(offer, residents);
            adapted["id"] = name;
            adapted["parent"] = offer.name;
            models.push_back(std::move(adapted));
        }
    }
    return {to_text({{"object", "list"}, {"data", models}})};
}

HttpResponse list_adapters(const PlainCall &call) {
    Json adapters = Json::array();
    for (const OfferedModel &offer : call.models.list()) {
        for (const auto &[name, scale] : offer.facts.adapters) {
            adapters.push_back(Json({{"id", adapters.size()}, {"path", name}, {"scale", scale}}));
        }
    }
    return {to_text(adapters)};
}

HttpResponse retrieve_model(const PlainCall &call) {
    const OfferedModel offer = call.models.find(std::string(call.rest));
    return {to_text(openai_description(offer, call.models.residents()))};
}

HttpResponse ollama_list(const PlainCall &call) {
    const auto residents = call.models.residents();
    Json models = Json::array();
    for (const OfferedModel &offer : call.models.list()) {
        models.push_back(
            ollama_description(offer, context_of(offer, resident_of(residents, offer))));
    }
    return {to_text({{"models", models}})};
}

HttpResponse ollama_list_loaded(const PlainCall &call) {
    Json models = Json::array();
    for (const auto &[offer, footprint, requests, time_left] : call.models.residents()) {
        Json model = ollama_description(offer, footprint.context);
        const auto seconds_left = static_cast<int64_t>(time_left.value_or(ollama_never).count());
        model["size"] = footprint.bytes;
        model["size_vram"] = footprint.gpu_bytes;
        model["expires_at"] = iso_time(std::time(nullptr) + seconds_left);
        model["expires_in"] = time_left ? Json(seconds_left) : Json();
        model["devices"] = footprint.devices;
        model["requests"] = requests;
        models.push_back(std::move(model));
    }
    return {to_text({{"models", models}})};
}

HttpResponse ollama_show(const PlainCall &call) {
    const OfferedModel offer = choose_model(call.http, call.models).offer;
    const ModelPool::Lease model = call.models.open(offer);
    const ModelFacts &facts = offer.facts;
    const uint32_t context = context_of(offer, resident_of(call.models.residents(), offer));
    return {to_text({{"modified_at", iso_time(offer.modified)},
                     {"details", ollama_details(facts)},
                     {"capabilities", facts.embeds ? Json::array({"embedding"})
                                                   : find_capabilities(model->opened())},
                     {"model_info",
                      {{"general.architecture", facts.family},
                       {"general.parameter_count", facts.parameters},
                       {facts.family + ".context_length", context}}}})};
}

} // namespace backplane::server
