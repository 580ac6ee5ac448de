#include "checksum.hpp"

#include <algorithm>
#include <cctype>

#include <fmt/format.h>

#include "file.hpp"
#include "progress_bar.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

constexpr size_t sha1_digits = 40;
constexpr size_t sha256_digits = 64;

} // namespace

bool is_checksum(std::string_view etag) {
    return (etag.size() == sha1_digits || etag.size() == sha256_digits) &&
           std::ranges::all_of(etag, [](unsigned char c) { return std::isxdigit(c); });
}

Checksum::Checksum(std::string_view etag, uint64_t size) : expected_(lower_case(etag)) {
    if (!is_checksum(etag)) {
        return;
    }
    const bool is_git_blob = etag.size() == sha1_digits;
    digest_.emplace(is_git_blob ? Digest::Algorithm::sha1 : Digest::Algorithm::sha256);
    if (is_git_blob) {
        add(fmt::format("blob {}", size) + '\0');
    }
}

void Checksum::add(std::string_view bytes) {
    if (digest_) {
        digest_->add(bytes);
    }
}

void Checksum::add_file(const std::filesystem::path &path, const std::string &progress_label) {
    constexpr uint64_t piece_bytes = 1 << 20;
    const InputFile file(path);
    ProgressBar bar(progress_label);
    for (uint64_t offset = 0; digest_ && offset < file.size(); offset += piece_bytes) {
        add(file.read_text(offset, std::min(piece_bytes, file.size() - offset)));
        bar.update(offset, file.size());
    }
}

bool Checksum::matches() {
    return !digest_ || fmt::format("{:02x}", fmt::join(digest_->finish(), "")) == expected_;
}

} // namespace backplane::hub
