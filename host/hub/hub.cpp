#include "hub.hpp"

#include <stdexcept>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "checksum.hpp"
#include "download.hpp"
#include "log.hpp"
#include "retry.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

using nlohmann::json;

constexpr size_t max_listing_bytes = size_t{32} << 20;
constexpr int max_listing_pages = 1000; // The hub puts 1,000 entries on a page.

// From this many files on, the hub may leave some out of a revision's `siblings`.
constexpr size_t max_siblings = 50'000;

// A model that is cached should not wait long for a server that has stopped answering.
constexpr long first_try_seconds = 10;

// W/"abc" gives abc.
std::string bare_etag(std::string etag) {
    if (etag.starts_with("W/")) {
        etag.erase(0, 2);
    }
    std::erase(etag, '"');
    return etag;
}

// Returns the URL of the next page, from a header such as `<URL>; rel="next"`, or else "". Mirrors
// pass on links to the hub itself, where our token must not go, so of those only the query counts.
std::string next_page(const Response &response, const std::string &endpoint,
                      const std::string &path) {
    for (std::string link : split_list(response.header("link"), '<')) {
        std::erase_if(link, [](char c) { return c == '"' || c == ' '; });
        const size_t end = link.find('>');
        if (link.find(";rel=next", end) != std::string::npos) {
            link.resize(end);
            return link.starts_with(endpoint + '/')
                       ? link
                       : endpoint + path + link.substr(std::min(link.find('?'), link.size()));
        }
    }
    return "";
}

void add_tree_page(const std::string &body, Listing &listing) {
    for (const json &entry : json::parse(body).get<json::array_t>()) {
        if (entry.at("type") != "file") {
            continue;
        }
        // The `oid` beside an `lfs` object is that of git's pointer to the file.
        const json &contents = entry.value("lfs", json()).is_object() ? entry.at("lfs") : entry;
        FileInfo &info = listing[entry.at("path").get<std::string>()];
        // The hub masks a gated model's checksums for those without access.
        if (const std::string oid = contents.value("oid", ""); is_checksum(oid)) {
            info = {oid, contents.at("size").get<uint64_t>()};
        }
    }
}

Response not_a_listing() {
    return {.cause = Response::Cause::wrong_content, .failure = "the answer is not a listing"};
}

std::string advice_for(const Response &response, bool has_proxy) {
    if (response.cause == Response::Cause::certificate) {
        return "if a proxy or mirror has its own certificate, name it in REQUESTS_CA_BUNDLE";
    }
    if (response.cause == Response::Cause::wrong_content) {
        return "try again, and check HF_ENDPOINT and whether a proxy wants you to sign in";
    }
    if (response.status == 429) {
        return "try again later, or set HF_TOKEN, which raises the limit on requests";
    }
    // The server does not tell a missing repository from one that the caller may not see.
    if (response.status == 401 || response.status == 403 || response.status == 404) {
        return "check the name, and for a private or gated model set HF_TOKEN to the token of an "
               "account with access";
    }
    if (has_proxy) {
        return "check the proxy's address and password in https_proxy, http_proxy or all_proxy, "
               "or list the server in no_proxy";
    }
    return response.status >= 500 ? "try again later" : "check the connection and try again";
}

} // namespace

Hub::Hub(const Environment &environment, const ModelSpec &spec)
    : environment_(environment), repository_(spec.repository()), http_(environment) {}

std::runtime_error Hub::failure(const Response &response, const std::string &thing) const {
    const std::string &proxy = http_.proxy();
    return std::runtime_error(fmt::format("cannot get {} from {}{}: {}; {}", thing,
                                          environment_.endpoint,
                                          proxy.empty() ? "" : " through the proxy " + proxy,
                                          response.failure, advice_for(response, !proxy.empty())));
}

Response Hub::get_text(const std::string &url, std::optional<long> timeout, std::string &body) {
    body.clear();
    const auto receive = [&](const Response &, std::string_view bytes) {
        if (body.append(bytes).size() > max_listing_bytes) {
            throw std::runtime_error(fmt::format("the listing of {} exceeds the limit of {} MiB",
                                                 repository_, max_listing_bytes >> 20));
        }
    };
    return http_.send({.url = url, .timeout = timeout, .receive = receive});
}

void Hub::retry_text(const std::string &url, Response &response, std::string &body,
                     const std::function<bool()> &has_cached_copy) {
    if (has_cached_copy()) {
        return;
    }
    for (Backoff backoff; backoff.wait(response, repository_);) {
        response = get_text(url, environment_.metadata_timeout, body);
    }
}

// The tree has every file's checksum and size. Some mirrors lack it, so unless it `is_needed`, a
// failure gives an empty listing.
Listing Hub::read_tree(const std::string &commit, bool is_needed,
                       const std::function<bool()> &has_cached_copy) {
    const std::string path =
        fmt::format("/api/models/{}/tree/{}", repository_, http_.escape_path(commit));
    std::string url = environment_.endpoint + path + "?recursive=true&expand=false";
    Listing listing;
    for (int page = 0; !url.empty(); ++page) {
        if (page == max_listing_pages) {
            throw std::runtime_error(fmt::format("the listing of {} exceeds the limit of {} pages",
                                                 repository_, max_listing_pages));
        }
        is_needed |= page > 0;
        std::string body;
        Response response =
            get_text(url, environment_.metadata_timeout.value_or(first_try_seconds), body);
        // A mirror without a tree may just hang up, so for an optional one only a status counts.
        if (is_transient(response) && (is_needed || response.cause == Response::Cause::status)) {
            retry_text(url, response, body, has_cached_copy);
        }
        try {
            if (response.failure.empty()) {
                add_tree_page(body, listing);
            }
        } catch (const json::exception &) {
            response = not_a_listing();
        }
        if (!response.failure.empty()) {
            if (is_needed) {
                throw failure(response, repository_);
            }
            return {};
        }
        url = next_page(response, environment_.endpoint, path);
    }
    return listing;
}

Revision Hub::main_revision(const std::function<bool()> &has_cached_copy) {
    const std::string url =
        fmt::format("{}/api/models/{}/revision/main", environment_.endpoint, repository_);
    std::string body;
    Response response =
        get_text(url, environment_.metadata_timeout.value_or(first_try_seconds), body);
    // A server that cannot even be reached usually means a machine without a network.
    if (is_transient(response) && response.cause != Response::Cause::no_server) {
        retry_text(url, response, body, has_cached_copy);
    }
    if (!response.failure.empty()) {
        throw failure(response, repository_);
    }
    Revision revision;
    try {
        const json answer = json::parse(body);
        revision.commit = answer.at("sha").get<std::string>();
        for (const json &file : answer.value("siblings", json())) {
            revision.files.try_emplace(file.at("rfilename").get<std::string>());
        }
    } catch (const json::exception &) {
        throw failure(not_a_listing(), repository_);
    }
    Listing tree =
        read_tree(revision.commit, revision.files.empty() || revision.files.size() >= max_siblings,
                  has_cached_copy);
    tree.merge(revision.files);
    revision.files = std::move(tree);
    return revision;
}

FileInfo Hub::describe(const std::string &url, const std::string &file) {
    Response response;
    bool is_linked = false;
    Backoff backoff;
    do {
        response = http_.send({.url = url, .timeout = environment_.metadata_timeout});
        // A large file is described by the redirect to its store, whose own ETag is another.
        is_linked = !response.header("x-linked-size").empty();
    } while (!is_linked && backoff.wait(response, file));
    if (!response.failure.empty() && !is_linked) {
        throw failure(response, fmt::format("{} of {}", file, repository_));
    }
    const std::string linked_etag = response.header("x-linked-etag");
    FileInfo info{bare_etag(linked_etag.empty() ? response.header("etag") : linked_etag),
                  response.number_header(is_linked ? "x-linked-size" : "content-length")};
    if (info.etag.empty() || !info.size) {
        throw std::runtime_error(fmt::format("{} gave no ETag or no size for {}; check HF_ENDPOINT",
                                             environment_.endpoint, file));
    }
    return info;
}

void Hub::fetch(Revision &revision, const std::string &file, Cache &cache) {
    const std::string url = fmt::format("{}/{}/resolve/{}/{}", environment_.endpoint, repository_,
                                        revision.commit, http_.escape_path(file));
    FileInfo &info = revision.files.at(file);
    const bool is_described = !info.etag.empty();
    if (!is_described) {
        info = cache.listing_of(revision.commit)[file];
    }
    if ((is_checksum(info.etag) || info.size) && cache.has_intact(revision.commit, file, info)) {
        return;
    }
    if (!is_described) {
        info = describe(url, file);
        if (cache.has_intact(revision.commit, file, info)) {
            return;
        }
    }
    cache.add(revision.commit, file, info, [&](const std::filesystem::path &partial) {
        if (!is_checksum(info.etag)) {
            log_warning(fmt::format("{} gives no checksum for {}, so only its size is verified",
                                    environment_.endpoint, file));
        }
        const Response response = download_file(http_, {file, url, info.etag, *info.size}, partial,
                                                environment_.download_timeout);
        if (!response.failure.empty()) {
            throw failure(response, fmt::format("{} of {}", file, repository_));
        }
    });
}

} // namespace backplane::hub
