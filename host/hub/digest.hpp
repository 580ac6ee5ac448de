// SHA-1 and SHA-256, from OpenSSL or from Windows.
#pragma once

#include <memory>
#include <string_view>
#include <vector>

namespace backplane::hub {

class Digest {
public:
    enum class Algorithm { sha1, sha256 };

    explicit Digest(Algorithm algorithm);

    void add(std::string_view bytes);

    // Ends the hashing, so it may be called only once.
    std::vector<unsigned char> finish();

private:
    std::unique_ptr<void, void (*)(void *)> state_;
};

} // namespace backplane::hub
