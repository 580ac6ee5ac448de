#include "checksum.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>

#include <fmt/format.h>

#include "file.hpp"
#include "progress_bar.hpp"
#include "words.hpp"

namespace backplane::hub {
namespace {

constexpr size_t sha1_digits = 40;
constexpr size_t sha256_digits = 64;

void check_openssl(int result) {
    if (result != 1) {
        throw std::runtime_error("OpenSSL cannot compute SHA-1 or SHA-256, which downloads need; "
                                 "check its configuration");
    }
}

} // namespace

bool is_checksum(std::string_view etag) {
    return (etag.size() == sha1_digits || etag.size() == sha256_digits) &&
           std::ranges::all_of(etag, [](unsigned char c) { return std::isxdigit(c); });
}

Checksum::Checksum(std::string_view etag, uint64_t size)
    : expected_(lower_case(etag)), context_(nullptr, EVP_MD_CTX_free) {
    if (!is_checksum(etag)) {
        return;
    }
    context_.reset(EVP_MD_CTX_new());
    if (!context_) {
        throw std::bad_alloc();
    }
    const bool is_git_blob = etag.size() == sha1_digits;
    check_openssl(
        EVP_DigestInit_ex(context_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr));
    if (is_git_blob) {
        add(fmt::format("blob {}", size) + '\0');
    }
}

void Checksum::add(std::string_view bytes) {
    if (context_) {
        check_openssl(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
    }
}

void Checksum::add_file(const std::filesystem::path &path, const std::string &progress_label) {
    constexpr uint64_t piece_bytes = 1 << 20;
    const InputFile file(path);
    ProgressBar bar(progress_label);
    for (uint64_t offset = 0; context_ && offset < file.size(); offset += piece_bytes) {
        add(file.read_text(offset, std::min(piece_bytes, file.size() - offset)));
        bar.update(offset, file.size());
    }
}

bool Checksum::matches() {
    if (!context_) {
        return true;
    }
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned length = 0;
    check_openssl(EVP_DigestFinal_ex(context_.get(), digest.data(), &length));
    return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + length, "")) ==
           expected_;
}

} // namespace backplane::hub
