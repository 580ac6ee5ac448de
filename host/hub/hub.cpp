#include "hub.hpp"

#include <cerrno>
#include <charconv>
#include <fstream>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "log.hpp"
#include "progress_bar.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t max_listing_bytes = size_t{32} << 20;

// W/"abc" gives abc.
std::string bare_etag(std::string etag) {
    if (etag.starts_with("W/")) {
        etag.erase(0, 2);
    }
    std::erase(etag, '"');
    return etag;
}

std::string size_text(uint64_t bytes) {
    return bytes < 1'000'000 ? fmt::format("{} kB", (bytes + 999) / 1000)
                             : fmt::format("{:.1f} MB", static_cast<double>(bytes) / 1e6);
}

} // namespace

Hub::Hub(const Environment &environment, const ModelSpec &spec)
    : endpoint_(environment.endpoint), repository_(spec.repository()), http_(environment) {}

void Hub::fail(const Response &response, const std::string &thing) const {
    const std::string problem =
        fmt::format("cannot get {} from {}: {}", thing, endpoint_, response.failure);
    // The server does not tell a missing repository from one that the caller may not see.
    if (response.status == 401 || response.status == 403 || response.status == 404) {
        throw std::runtime_error(problem + "; check the name, and for a private or gated model "
                                           "set HF_TOKEN to the token of an account with access");
    }
    throw Unreachable(problem + "; check the connection and try again");
}

Revision Hub::main_revision() {
    std::string body;
    const auto receive = [&](std::string_view bytes) {
        if (body.append(bytes).size() > max_listing_bytes) {
            throw std::runtime_error(fmt::format("the listing of {} exceeds the limit of {} MiB",
                                                 repository_, max_listing_bytes >> 20));
        }
    };
    const Response response =
        http_.send({.url = fmt::format("{}/api/models/{}/revision/main", endpoint_, repository_),
                    .receive = receive});
    if (!response.failure.empty()) {
        fail(response, repository_);
    }
    try {
        const auto listing = nlohmann::json::parse(body);
        Revision revision{listing.at("sha").get<std::string>()};
        for (const auto &file : listing.at("siblings")) {
            revision.files.push_back(file.at("rfilename").get<std::string>());
        }
        return revision;
    } catch (const nlohmann::json::exception &) {
        throw Unreachable(fmt::format("{} did not answer with a listing of {}; check HF_ENDPOINT, "
                                      "and whether a proxy wants you to sign in",
                                      endpoint_, repository_));
    }
}

Hub::RemoteFile Hub::describe(const std::string &commit, const std::string &name) {
    RemoteFile file{.name = name,
                    .url = fmt::format("{}/{}/resolve/{}/{}", endpoint_, repository_, commit,
                                       http_.escape_path(name))};
    const Response response = http_.send({.url = file.url});

    // A large file is described by the redirect to its store, whose own ETag is another.
    const bool is_linked = !response.header("x-linked-size").empty();
    if (!response.failure.empty() && !is_linked) {
        fail(response, fmt::format("{} of {}", name, repository_));
    }
    const std::string linked_etag = response.header("x-linked-etag");
    file.etag = bare_etag(linked_etag.empty() ? response.header("etag") : linked_etag);
    const std::string size = response.header(is_linked ? "x-linked-size" : "content-length");
    if (file.etag.empty() ||
        std::from_chars(size.data(), size.data() + size.size(), file.size).ec != std::errc()) {
        throw std::runtime_error(
            fmt::format("{} gave no ETag or no size for {}; check HF_ENDPOINT", endpoint_, name));
    }
    return file;
}

void Hub::download(const RemoteFile &file, const fs::path &partial) {
    std::ofstream out(partial, std::ios::binary | std::ios::app);
    const auto check_written = [&] {
        if (!out.flush()) {
            throw std::system_error(errno, std::generic_category(),
                                    "cannot write " + partial.string());
        }
    };
    check_written();
    uint64_t done = fs::file_size(partial);
    const auto start_over = [&] {
        fs::resize_file(partial, 0);
        done = 0;
    };
    if (done > file.size) {
        start_over();
    }

    log_info(fmt::format("{} {} ({})", done > 0 ? "resuming" : "downloading", file.name,
                         size_text(file.size)));
    ProgressBar bar(file.name);
    const auto receive = [&](std::string_view bytes) {
        if (bytes.size() > file.size - done) {
            start_over();
            throw std::runtime_error(fmt::format("{} sent more of {} than the {} bytes announced",
                                                 endpoint_, file.name, file.size));
        }
        out << bytes;
        check_written();
        done += bytes.size();
        bar.update(done, file.size);
    };

    // A broken connection is taken up again for as long as each try gets further than any before.
    for (uint64_t furthest = done; done < file.size;) {
        Response response = http_.send({file.url, done, receive});
        if (response.refused_range) {
            start_over();
            response = http_.send({file.url, done, receive});
        }
        if (done <= furthest) {
            if (response.failure.empty()) {
                response.failure = "the file ended early";
            }
            fail(response, fmt::format("{} of {}", file.name, repository_));
        }
        furthest = done;
    }
}

void Hub::fetch(const std::string &commit, const std::string &file, const Cache &cache) {
    if (fs::exists(cache.path_of(commit, file))) {
        return;
    }
    const RemoteFile remote = describe(commit, file);
    cache.add(commit, file, remote.etag,
              [&](const fs::path &partial) { download(remote, partial); });
}

} // namespace backplane::hub
