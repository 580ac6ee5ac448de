#include "download.hpp"

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <utility>

#include <fmt/core.h>

#include "checksum.hpp"
#include "file_error.hpp"
#include "log.hpp"
#include "progress_bar.hpp"
#include "retry.hpp"
#include "system.hpp"

namespace backplane::hub {
namespace {

namespace fs = std::filesystem;

// The server's answer is not the file that it announced.
class WrongContent : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

std::string size_text(uint64_t bytes) {
    return bytes < 1'000'000 ? fmt::format("{} kB", (bytes + 999) / 1000)
                             : fmt::format("{:.1f} MB", static_cast<double>(bytes) / 1e6);
}

// The bytes that have arrived, with their running checksum.
class PartialFile {
public:
    PartialFile(const RemoteFile &file, const fs::path &path)
        : file_(file), path_(path), out_(path, std::ios::binary | std::ios::app),
          checksum_(file.etag, file.size) {
        check_written();
        size_ = fs::file_size(path);
        if (size_ > file.size) {
            clear();
        }
        check_space();
        if (size_ > 0) {
            out_.close(); // On Windows, a file that is being read can have no writer.
            checksum_.add_file(path, file.name);
            out_.open(path, std::ios::binary | std::ios::app);
            check_written();
        }
    }

    uint64_t size() const { return size_; }

    void clear() {
        fs::resize_file(path_, 0);
        size_ = 0;
        checksum_ = Checksum(file_.etag, file_.size);
    }

    void append(std::string_view bytes) {
        if (bytes.size() > file_.size - size_) {
            clear();
            throw WrongContent(fmt::format("more arrived than the {} bytes announced", file_.size));
        }
        out_ << bytes;
        check_written();
        checksum_.add(bytes);
        size_ += bytes.size();
    }

    void finish() {
        if (!checksum_.matches()) {
            clear();
            throw WrongContent(
                fmt::format("what arrived does not have the checksum {}", file_.etag));
        }
        sync_to_disk(path_);
    }

private:
    void check_written() {
        if (!out_.flush()) {
            throw std::system_error(errno, std::generic_category(),
                                    "cannot write " + path_.string());
        }
    }

    // A file system that does not know its space reports a capacity of zero.
    void check_space() const {
        std::error_code unknown;
        const fs::space_info space = fs::space(path_, unknown);
        if (!unknown && space.capacity > 0 && space.available < file_.size - size_) {
            throw FileError(path_.parent_path(),
                            "{} needs {} and {} is free; make room, or set HF_HUB_CACHE to a "
                            "folder on another disk",
                            file_.name, size_text(file_.size - size_), size_text(space.available));
        }
    }

    const RemoteFile &file_;
    fs::path path_;
    std::ofstream out_;
    Checksum checksum_;
    uint64_t size_ = 0;
};

// Throws unless the headers announce the whole file, or a range of it that starts at byte `from`.
void check_announced_bytes(const Response &response, uint64_t from, uint64_t size) {
    uint64_t expected = size;
    if (response.status == 206) {
        const std::string range = response.header("content-range");
        const std::string start = fmt::format("bytes {}-", from);
        // A server may send less than the rest of the file, and need not know the total.
        const uint64_t last =
            range.starts_with(start) ? std::strtoull(&range[start.size()], nullptr, 10) : size;
        if (last < from || last >= size ||
            !(range.ends_with(fmt::format("/{}", size)) || range.ends_with("/*"))) {
            throw WrongContent(fmt::format("the answer has the range {}, not bytes {}-{}/{}",
                                           quoted_excerpt(range), from, size - 1, size));
        }
        expected = last - from + 1;
    }
    const auto length = response.number_header("content-length");
    if (length && *length != expected) {
        throw WrongContent(fmt::format("the answer has {} bytes, not {}", *length, expected));
    }
    if (!length && response.header("content-type").starts_with("text/html")) {
        throw WrongContent("the answer is a web page");
    }
}

// Asks once for the bytes from `from` on, keeps what arrives, and moves `from` past it.
Response request_bytes(Http &http, const RemoteFile &file, PartialFile &partial, uint64_t &from,
                       std::optional<long> timeout) {
    ProgressBar bar(file.name);
    bool has_started = false;
    const auto receive = [&](const Response &response, std::string_view bytes) {
        if (!std::exchange(has_started, true)) {
            check_announced_bytes(response, from, file.size);
            if (response.status != 206 || from == 0) {
                partial.clear();
            }
        }
        partial.append(bytes);
        bar.update(partial.size(), file.size);
    };
    Response response = http.send({file.url, timeout, from, receive});
    if (response.status == 416) {
        throw WrongContent("the server refuses the range");
    }
    if (response.failure.empty() && (!has_started || partial.size() < file.size)) {
        // A whole answer that is too short may be any document, and only a checksum would tell.
        if (has_started && response.status != 206 && !is_checksum(file.etag)) {
            partial.clear();
        }
        response.cause = Response::Cause::broken;
        response.failure = "the file ended early";
    }
    if (has_started) {
        from = partial.size();
    }
    return response;
}

// A broken connection is taken up again at once if it got further than any before it.
Response request_rest(Http &http, const RemoteFile &file, PartialFile &partial, uint64_t from,
                      std::optional<long> timeout) {
    Backoff backoff;
    for (uint64_t furthest = from; from < file.size;) {
        Response response = request_bytes(http, file, partial, from, timeout);
        if (from > furthest) {
            furthest = from;
            backoff = Backoff();
        } else if (!backoff.wait(response, file.name)) {
            return response;
        }
    }
    return {};
}

} // namespace

Response download_file(Http &http, const RemoteFile &file, const fs::path &path,
                       std::optional<long> timeout) {
    PartialFile partial(file, path);
    if (partial.size() < file.size) {
        log_info(fmt::format("{} {} ({})", partial.size() > 0 ? "resuming" : "downloading",
                             file.name, size_text(file.size)));
    }
    // The second try asks for the whole file, so it gets past wrong bytes from an earlier run and
    // past a server that mishandles ranges, as well as a fault on the way.
    for (bool is_last_try = false;; is_last_try = true) {
        try {
            Response response =
                request_rest(http, file, partial, is_last_try ? 0 : partial.size(), timeout);
            if (response.failure.empty()) {
                partial.finish();
            }
            return response;
        } catch (const WrongContent &error) {
            if (is_last_try) {
                return {.cause = Response::Cause::wrong_content, .failure = error.what()};
            }
            log_warning(fmt::format("{}: {}; starting again", file.name, error.what()));
        }
    }
}

} // namespace backplane::hub
