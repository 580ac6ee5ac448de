#include "digest.hpp"

#include <stdexcept>

#include <fmt/core.h>

#include "backplane/win32.hpp"

#include <bcrypt.h>

namespace backplane::hub {
namespace {

void check_status(NTSTATUS status) {
    if (status < 0) {
        throw std::runtime_error(
            fmt::format("Windows cannot compute SHA-1 or SHA-256, which downloads need (status "
                        "0x{:08X}); check the system's policy on cryptography",
                        static_cast<uint32_t>(status)));
    }
}

// A provider must outlive its hashes, so it stays open.
BCRYPT_ALG_HANDLE open_provider(const wchar_t *algorithm) {
    BCRYPT_ALG_HANDLE provider = nullptr;
    check_status(BCryptOpenAlgorithmProvider(&provider, algorithm, nullptr, 0));
    return provider;
}

} // namespace

Digest::Digest(Algorithm algorithm) : state_(nullptr, [](void *hash) { BCryptDestroyHash(hash); }) {
    static const BCRYPT_ALG_HANDLE sha1 = open_provider(BCRYPT_SHA1_ALGORITHM);
    static const BCRYPT_ALG_HANDLE sha256 = open_provider(BCRYPT_SHA256_ALGORITHM);
    BCRYPT_HASH_HANDLE hash = nullptr;
    check_status(BCryptCreateHash(algorithm == Algorithm::sha1 ? sha1 : sha256, &hash, nullptr, 0,
                                  nullptr, 0, 0));
    state_.reset(hash);
}

void Digest::add(std::string_view bytes) {
    auto *input = reinterpret_cast<PUCHAR>(const_cast<char *>(bytes.data())); // It is only read.
    check_status(BCryptHashData(state_.get(), input, bytes.size(), 0));
}

std::vector<unsigned char> Digest::finish() {
    DWORD length = 0;
    ULONG written = 0;
    check_status(BCryptGetProperty(state_.get(), BCRYPT_HASH_LENGTH,
                                   reinterpret_cast<PUCHAR>(&length), sizeof length, &written, 0));
    std::vector<unsigned char> digest(length);
    check_status(BCryptFinishHash(state_.get(), digest.data(), length, 0));
    return digest;
}

} // namespace backplane::hub
