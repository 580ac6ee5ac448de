#include "digest.hpp"

#include <stdexcept>

#include <openssl/evp.h>

namespace backplane::hub {
namespace {

EVP_MD_CTX *context_of(void *state) {
    return static_cast<EVP_MD_CTX *>(state);
}

void check_openssl(int result) {
    if (result != 1) {
        throw std::runtime_error("OpenSSL cannot compute SHA-1 or SHA-256, which downloads need; "
                                 "check its configuration");
    }
}

} // namespace

Digest::Digest(Algorithm algorithm)
    : state_(EVP_MD_CTX_new(), [](void *state) { EVP_MD_CTX_free(context_of(state)); }) {
    if (!state_) {
        throw std::bad_alloc();
    }
    check_openssl(EVP_DigestInit_ex(context_of(state_.get()),
                                    algorithm == Algorithm::sha1 ? EVP_sha1() : EVP_sha256(),
                                    nullptr));
}

void Digest::add(std::string_view bytes) {
    check_openssl(EVP_DigestUpdate(context_of(state_.get()), bytes.data(), bytes.size()));
}

std::vector<unsigned char> Digest::finish() {
    std::vector<unsigned char> digest(EVP_MAX_MD_SIZE);
    unsigned length = 0;
    check_openssl(EVP_DigestFinal_ex(context_of(state_.get()), digest.data(), &length));
    digest.resize(length);
    return digest;
}

} // namespace backplane::hub
