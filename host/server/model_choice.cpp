// Reads which model a request asks for.
#include <charconv>

#include "json.hpp"
#include "protocol.hpp"

namespace backplane::server {
namespace {

// Ollama takes a number of seconds, or a duration in Go's form, such as "1h30m". A time below 0
// stands for no limit.
ModelPool::Seconds read_keep_alive(const Field &field) {
    if (!field.json().is_string()) {
        return ModelPool::Seconds(field.number(-1e30, 1e30));
    }
    static const std::map<std::string_view, double> units = {
        {"", 1}, {"ns", 1e-9}, {"us", 1e-6}, {"ms", 1e-3}, {"s", 1}, {"m", 60}, {"h", 3600}};
    constexpr const char *digits = "0123456789.";
    std::string_view rest = field.text();
    const bool is_negative = rest.starts_with('-');
    rest.remove_prefix(is_negative ? 1 : 0);
    double seconds = 0;
    do {
        const std::string_view number = rest.substr(0, rest.find_first_not_of(digits));
        rest.remove_prefix(number.size());
        const auto unit = units.find(rest.substr(0, rest.find_first_of(digits)));
        double count = 0;
        const char *end = number.data() + number.size();
        if (const auto [stop, error] = std::from_chars(number.data(), end, count);
            error != std::errc() || stop != end || unit == units.end()) {
            field.refuse("must be a number of seconds, or a duration such as \"5m\"",
                         "invalid_value");
        }
        rest.remove_prefix(unit->first.size());
        seconds += count * unit->second;
    } while (!rest.empty());
    return ModelPool::Seconds(is_negative ? -seconds : seconds);
}

} // namespace

ModelChoice choose_model(const HttpRequest &request, const ModelPool &models) {
    if (models.only_model()) {
        return {*models.only_model()};
    }
    const Json document = parse_body(request.body);
    Field body(document);
    ModelChoice choice;
    if (const auto keep_alive = body.find("keep_alive")) {
        choice.keep_alive = read_keep_alive(*keep_alive);
    }
    const auto name = body.find("name"); // Ollama's older clients say this.
    choice.offer =
        models.find((name && !body.find("model") ? *name : body.require("model")).text());
    return choice;
}

} // namespace backplane::server
