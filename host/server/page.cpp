#include "page.hpp"

#include <fmt/core.h>

#include "file.hpp"

namespace backplane::server {
namespace {

// Whatever a model's text may smuggle into the page, it can run nothing and fetch nothing.
constexpr const char *content_policy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

HttpResponse page_file(const std::filesystem::path &folder, std::string_view name) {
    static const std::map<std::string_view, const char *> types = {
        {".css", "text/css; charset=utf-8"},
        {".html", "text/html; charset=utf-8"},
        {".js", "text/javascript; charset=utf-8"},
        {".svg", "image/svg+xml"}};

    // A name has only letters before its ending, so it cannot lead out of the folder.
    const size_t ending = name.find_first_not_of("abcdefghijklmnopqrstuvwxyz");
    const auto type = types.find(name.substr(std::min(ending, name.size())));
    if (std::error_code ignored;
        type == types.end() || !std::filesystem::is_regular_file(folder / name, ignored)) {
        throw ApiError(404, fmt::format("the page has no file {:.200}", name));
    }
    const InputFile file(folder / name, false);
    return {.body = file.read_text(0, file.size()),
            .content_type = type->second,
            .headers = {{"Cache-Control", "no-cache"},
                        {"Content-Security-Policy", content_policy},
                        {"Referrer-Policy", "same-origin"},
                        {"X-Content-Type-Options", "nosniff"},
                        {"X-DNS-Prefetch-Control", "off"}}};
}

} // namespace

std::vector<Route> page_routes(const std::filesystem::path &folder) {
    const auto serve_file = [folder](const PlainCall &call) {
        return page_file(folder, call.http.path == "/" ? "index.html" : call.rest);
    };
    return {{.method = "GET", .path = "/", .answer = serve_file, .needs_key = false},
            {.method = "GET", .path = "/page/", .answer = serve_file, .needs_key = false}};
}

} // namespace backplane::server
